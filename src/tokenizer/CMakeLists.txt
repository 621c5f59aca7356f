graft_layer(tokenizer graft_formats PkgConfig::pcre2 PkgConfig::utf8proc)
