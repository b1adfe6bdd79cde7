# llama-cpp-python turns this on for llama.cpp's programs, and does not ship them.
set(LLAMA_BUILD_COMMON OFF)
