eval "$(graft completion bash)"
