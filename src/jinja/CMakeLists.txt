graft_layer(jinja graft_base PkgConfig::utf8proc)
