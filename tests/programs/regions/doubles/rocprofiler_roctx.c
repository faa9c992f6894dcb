/* A double of rocprofiler-sdk's ROCTx library, whose functions end in a jump through a table. */
#include <stdint.h>

static uint64_t last_id;
static uint64_t nothing(uint64_t ignored) { return 0; }
static uint64_t next_id(uint64_t ignored) { return ++last_id; }
static uint64_t (*table[])(uint64_t) = {nothing, next_id};

__attribute__((noipa)) static uint64_t (**get_table(void))(uint64_t) { return table; }

uint64_t roctxRangePushA(uint64_t name) { return get_table()[0](name); }
uint64_t roctxRangePop(void) { return get_table()[0](0); }
uint64_t roctxRangeStartA(uint64_t name) { return get_table()[1](name); }
uint64_t roctxRangeStop(uint64_t id) { return get_table()[0](id); }
