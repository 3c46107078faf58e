//go:build race

package sys

import (
	"runtime"
	"unsafe"
)

// The race detector ignores mapped memory, so it cannot see that a completion
// follows a post. As package syscall does for I/O, one variable stands for
// every device.
var deviceSync int64

// RaceEnabled tells whether the race detector is built in.
const RaceEnabled = true

// RaceRelease orders all earlier accesses before what a device does next.
func RaceRelease() { runtime.RaceReleaseMerge(unsafe.Pointer(&deviceSync)) }

// RaceAcquire orders what a device has done before all later accesses.
func RaceAcquire() { runtime.RaceAcquire(unsafe.Pointer(&deviceSync)) }
