graft_layer(data graft_ops graft_text PkgConfig::utf8proc ZLIB::ZLIB)
