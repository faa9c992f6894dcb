/* Compiled last. RECORD_SIZES lists each record with the size that user space takes it to have. */
#define SAME_SIZE(record, size) _Static_assert(sizeof(struct record) == size, "user space misreads struct " #record);
RECORD_SIZES
