graft_layer(base fmt::fmt nlohmann_json::nlohmann_json PkgConfig::xxhash Threads::Threads OpenSSL::Crypto)
