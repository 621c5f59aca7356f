graft_layer(text graft_formats PkgConfig::pcre2 PkgConfig::utf8proc)
