/* BCC sizes ring buffers with this. The probes declare none through BCC. */
#define PAGE_SIZE 4096
