graft_layer(text graft_base PkgConfig::pcre2 PkgConfig::utf8proc)
