graft_layer(formats graft_tensor CURL::libcurl OpenSSL::Crypto)
