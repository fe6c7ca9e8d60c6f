# Replaces the file in torch's CUDA wheel, which demands a CUDA toolkit even for a CPU extension.
set(TORCH_INSTALL_PREFIX "$ENV{RIG_TORCH_FOLDER}")
add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/include" "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
target_link_libraries(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so" "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
set(TORCH_LIBRARIES torch)
# Every source file would otherwise parse all of torch's headers again.
target_precompile_headers(torch INTERFACE <torch/all.h>)
