/* For programs that expect struct pt_regs here, such as the benchmark's peers. */
#include <linux/types.h>
