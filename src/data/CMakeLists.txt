graft_layer(data graft_text PkgConfig::utf8proc ZLIB::ZLIB)
