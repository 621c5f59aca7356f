graft_layer(lora graft_checkpoint PkgConfig::pcre2)
