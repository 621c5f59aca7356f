graft_layer(report graft_base Boost::headers)
