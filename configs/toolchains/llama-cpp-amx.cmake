# Leaves out llama.cpp's AMX kernels where the compiler would break them. CMake reads this file after project().
#
# In GCC 12's header, _tile_loadconfig tells the optimizer that it reads 8 of the configuration's 64 bytes. The rest is
# then never written, and the first product with a quantized matrix ends in "Illegal instruction".
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    execute_process(
        COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=include/amxtileintrin.h
        OUTPUT_VARIABLE amx_header OUTPUT_STRIP_TRAILING_WHITESPACE
    )
    if(EXISTS "${amx_header}")
        file(STRINGS "${amx_header}" short_read REGEX "ldtilecfg.*const void \\*\\*")
        if(short_read)
            add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-mno-amx-tile;-mno-amx-int8;-mno-amx-bf16>")
        endif()
    endif()
endif()
