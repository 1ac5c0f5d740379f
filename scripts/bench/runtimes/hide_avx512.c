// Makes `cpuid` deny AVX-512 and AMX on one thread, for a library that has no switch of its own.
// Linux can make that instruction fault, and the handler then answers in its place.
#define _GNU_SOURCE
#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#define BIT(n) (1u << (n))

// The features in leaf 7: eax, ebx, ecx and edx of its first two subleaves.
static const unsigned HIDDEN[2][4] = {
    {0, BIT(16) | BIT(17) | BIT(21) | BIT(26) | BIT(27) | BIT(28) | BIT(30) | BIT(31),
     BIT(1) | BIT(6) | BIT(11) | BIT(12) | BIT(14),
     BIT(2) | BIT(3) | BIT(8) | BIT(22) | BIT(23) | BIT(24) | BIT(25)},
    {BIT(5) | BIT(21), 0, 0, BIT(19)},
};

// Both return 0, or -1 where the processor or the kernel cannot do it.
int reveal(void) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, 1); }
static int make_fault(void) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, 0); }

static void answer(int number, siginfo_t *info, void *context) {
  greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
  const unsigned char *code = (const unsigned char *)registers[REG_RIP];
  if (info->si_code != SI_KERNEL || code[0] != 0x0f || code[1] != 0xa2) {
    signal(number, SIG_DFL);  // A real fault, which now happens again.
    return;
  }
  const int places[4] = {REG_RAX, REG_RBX, REG_RCX, REG_RDX};
  unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX], words[4];
  reveal();
  __cpuid_count(leaf, subleaf, words[0], words[1], words[2], words[3]);
  make_fault();
  for (int n = 0; n < 4; n++)
    registers[places[n]] = words[n] & ~(leaf == 7 && subleaf < 2 ? HIDDEN[subleaf][n] : 0);
  registers[REG_RIP] += 2;
}

// The handler stays, for the threads that start before `reveal` and so inherit the fault.
int hide(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = answer, .sa_flags = SA_SIGINFO}, 0);
  return make_fault();
}
