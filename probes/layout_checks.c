/* Compiled last. LAYOUT_CHECKS lists every record, field and constant as ebpf_trace/kernel/records.py declares it. */
#define SAME_SIZE(record, size) _Static_assert(sizeof(struct record) == size, "user space misreads struct " #record);
#define SAME_FIELD(record, field, offset, size) \
	_Static_assert(__builtin_offsetof(struct record, field) == offset && sizeof(((struct record *)0)->field) == size, \
		       "user space misreads " #record "." #field);
#define SAME_VALUE(name, value) _Static_assert(name == value##ULL, "user space has another value for " #name);
LAYOUT_CHECKS
