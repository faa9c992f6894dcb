/* What a HIP program lacks if only its host side was compiled, and it runs without a GPU. */
const char __hip_fatbin[4096] = "__CLANG_OFFLOAD_BUNDLE__";

/* A test double. The real one fails without a GPU, and <<< >>> then launches nothing. */
int __hipPushCallConfiguration(void) { return 0; }
