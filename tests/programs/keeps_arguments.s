# Functions that call `inner` once, and keep their arguments in different ways. They are read, and never run.
    .intel_syntax noprefix
.macro function name
    .globl \name
    .type \name, @function
\name:
    .cfi_startproc
.endm
.macro end name
    call inner
    ud2
    .cfi_endproc
    .size \name, . - \name
.endm

inner:
    ret

function register_and_slot
    mov rbx, rdi
    sub rsp, 24
    mov [rsp + 8], esi
end register_and_slot

function on_one_path
    mov rbx, rdi
    mov rbp, rsi
    test edx, edx
    je 1f
    mov rbx, rcx
1:
end on_one_path

function changed
    mov rbx, rdi
    mov rbp, rsi
    push rdx
    inc ebx
    xchg r12, rbp
    mov byte ptr [rsp + 2], 0
end changed

function past_a_dead_end
    mov rbx, rdi
    test esi, esi
    je 1f
    xor ebx, ebx
    call abort@PLT
1:
end past_a_dead_end

function from_the_stack
    push rbp
    mov rbp, rsp
    and rsp, -32
    mov r12, [rbp + 16]
end from_the_stack

    .section .note.GNU-stack, "", @progbits
