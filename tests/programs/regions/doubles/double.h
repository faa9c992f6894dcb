/*
 * Test doubles of the tools that no package registry has. Each has its tool's signatures, makes handles by the same
 * rules, and calls the same other markers from inside. None measures anything.
 */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define APART __attribute__((noipa))

/* Gives a function a body, and keeps the call before it from being a tail call. */
#define WORK() asm volatile("nop" ::: "memory")
