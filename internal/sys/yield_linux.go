package sys

import "golang.org/x/sys/unix"

// YieldThread lets other threads that wait for this CPU run first, such as the
// kernel's workers that carry out Soft-RoCE's requests.
func YieldThread() { _, _ = unix.RawSyscallNoError(unix.SYS_SCHED_YIELD, 0, 0, 0) }
