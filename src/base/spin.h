/* Waiting for another thread without a system call. */
#ifndef TW_BASE_SPIN_H
#define TW_BASE_SPIN_H

/* One round of a busy wait, which leaves the core to its other thread. */
static inline void tw_spin_once(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif
