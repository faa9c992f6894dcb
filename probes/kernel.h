/* The kernel's helpers, the maps, and the calling convention. */
#pragma once

#include "records.h"

#define INLINE static inline __attribute__((always_inline))

/* Declared by number, because an old BCC lacks some and redefines others. */
static void *(*const map_lookup)(void *map, const void *key) = (void *)1;
static long (*const map_update)(void *map, const void *key, const void *value, u64 flags) = (void *)2;
static long (*const map_delete)(void *map, const void *key) = (void *)3;
static u64 (*const clock_ns)(void) = (void *)5;
static u32 (*const random_word)(void) = (void *)7;
static long (*const tail_call)(void *ctx, void *map, u32 index) = (void *)12;
static u64 (*const current_pid_tgid)(void) = (void *)14;
static long (*const queue_push)(void *map, const void *value, u64 flags) = (void *)87;
static long (*const queue_pop)(void *map, void *value) = (void *)88;
static long (*const read_user)(void *to, u32 size, u64 address) = (void *)112;
static long (*const read_kernel)(void *to, u32 size, u64 address) = (void *)113;
static long (*const read_user_string)(void *to, u32 size, u64 address) = (void *)114;
static long (*const signal_thread)(u32 signal) = (void *)117;
static long (*const namespace_pid_tgid)(u64 device, u64 inode, void *ids, u32 size) = (void *)120;
static void *(*const ring_reserve)(void *ring, u64 size, u64 flags) = (void *)131;
static void (*const ring_submit)(void *record, u64 flags) = (void *)132;
static void *(*const task_storage)(void *map, void *task, void *value, u64 flags) = (void *)156;
static void *(*const current_task)(void) = (void *)158;
static u64 (*const probed_address)(void *ctx) = (void *)173;
static u64 (*const link_cookie)(void *ctx) = (void *)174;

#define ONLY_IF_NEW 1
#define CREATE_STORAGE 1
#define NO_WAKEUP 1

#define MAP(name) ((void *)bpf_pseudo_fd(1, MAP_##name))
#define CONTROL ((struct control *)bpf_pseudo_fd(2, MAP_CONTROL))

/*
 * Makes the compiler forget what it knows of a value. On an index, that keeps its bound where the verifier can see it.
 * On a pointer, it stops the addresses of fields from being computed once and then parked on the stack.
 */
#define OPAQUE(value) asm volatile("" : "+r"(value))
/* The same pointer. Otherwise the compiler works out a field's address once, and keeps it on the BPF stack. */
#define FRESH(pointer) ({ __auto_type copy = (pointer); OPAQUE(copy); copy; })
#define BARRIER() asm volatile("" ::: "memory")
#define ADD(counter, amount) ((void)__sync_fetch_and_add(&(counter), (amount)))

/* Returns what was there. LLVM 11, in Ubuntu 22.04's BCC, lacks this instruction, so the loader puts it in. */
static u64 (*const compare_and_swap)(u64 *word, u64 expected, u64 value) = (void *)CALL_COMPARE_AND_SWAP;

INLINE void raise_to(u64 *highest, u64 value)
{
	u64 seen = *(volatile u64 *)highest;

#pragma unroll
	for (int attempt = 0; attempt < 4 && seen < value; attempt++) {
		u64 was = compare_and_swap(highest, seen, value);

		seen = was == seen ? value : was;
	}
}

INLINE u64 kernel_word(u64 address)
{
	u64 word;

	read_kernel(&word, 8, address);
	return word;
}

/* The loader finds the offsets in the kernel's BTF. */
#define TASK_FIELD(type, task, offset) (*(type *)((char *)(task) + (offset)))

/* The process's first thread. */
INLINE void *current_leader(void)
{
	return TASK_FIELD(void *, current_task(), GROUP_LEADER_OFFSET);
}

#if defined(__TARGET_ARCH_arm64)
#define REGISTER_ARGUMENTS 8
#define RETURN_SLOT 0 /* bytes of stack that a return pops */
#define IP(regs) ((regs)->pc)
#define RESULT(regs) ((regs)->regs[0])
#define ARGUMENT_0(regs) ((regs)->regs[0])
#define ARGUMENT_1(regs) ((regs)->regs[1])
#define ARGUMENT_2(regs) ((regs)->regs[2])
#define ARGUMENT_3(regs) ((regs)->regs[3])
#define ARGUMENT_4(regs) ((regs)->regs[4])
#define ARGUMENT_5(regs) ((regs)->regs[5])
#else
#define REGISTER_ARGUMENTS 6
#define RETURN_SLOT 8
#define IP(regs) ((regs)->ip)
#define RESULT(regs) ((regs)->ax)
#define ARGUMENT_0(regs) ((regs)->di)
#define ARGUMENT_1(regs) ((regs)->si)
#define ARGUMENT_2(regs) ((regs)->dx)
#define ARGUMENT_3(regs) ((regs)->cx)
#define ARGUMENT_4(regs) ((regs)->r8)
#define ARGUMENT_5(regs) ((regs)->r9)
#endif
