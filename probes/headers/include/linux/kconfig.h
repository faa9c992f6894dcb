/* These few files stand in for the kernel headers, which compute nodes seldom have. */
#define CONFIG_BPF_SYSCALL 1
