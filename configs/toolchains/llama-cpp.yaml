# The source distribution that llama-cpp.lock names. Change these together with its version.
sha256: 0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
llama_cpp_commit: f5e6915c2
