package sys

import "golang.org/x/sys/unix"

// AdviseHugePages asks for transparent huge pages under memory, which begins on a page.
// A host that has none refuses, and the memory works as before.
func AdviseHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }
