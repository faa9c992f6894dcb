"""Functions that a return probe would break. Even if the user names one, it is only counted and not timed."""

from ebpf_trace.catalog.patterns import Patterns

KEEP_RETURN_ADDRESS = Patterns(
    (
        # They return twice, on another stack, or never.
        "{,_,__}{,sig}{setjmp,longjmp}{,_chk}",
        "{,__}{vfork,clone,clone3}",
        "syscall",
        "{,__}{get,set,swap}context",
        "{jump,make,ontop}_fcontext",
        "{pthread,thrd}_exit",
        "__pthread_unwind*",
        "__libc_start_main",
        # They are entered without a call, so what is on top of the stack is no return address.
        "_start",
        "__{restore_rt,start_context}",
        "_dl_*",
        "__morestack*",
        "__x86_{indirect,return}_thunk*",
        "__llvm_retpoline*",
        # They read their return address to find their caller.
        "{,__}dl{open,mopen,sym,vsym,_iterate_phdr}",
        "{,_}mcount",
        "__fentry__",
        "{,__}backtrace",
        "_Unwind_*",
        "{,_UL*_,_U*_}unw_*",
        "__cxa_{throw,rethrow}",
    )
)
