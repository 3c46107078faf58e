package sim

import (
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/emulator/extent"
)

// userBytes is the process's memory at an address that arrived as a number.
//
//go:nocheckptr
func userBytes(address uint64, length int) []byte {
	if address == 0 {
		return nil
	}
	return unsafe.Slice(*(**byte)(unsafe.Pointer(&address)), length)
}

// processMemory is what a simulated adapter reaches: a bus address is the
// process's own, and the keys keep the adapter within what is pinned.
type processMemory struct{}

func (processMemory) At(address uint64, length int) []byte { return userBytes(address, length) }

// goHeap is the area that held a new slice at the last look. Go never unmaps
// it, so most registrations need no look.
var goHeap atomic.Pointer[extent.Span]

// pinnable tells whether Linux would pin a range of this process for long.
func pinnable(wanted extent.Span, write bool) bool {
	if heap := goHeap.Load(); heap != nil && heap.Contains(wanted) {
		return true
	}
	maps, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return true // a chroot with no /proc, or another system than Linux
	}
	for line := range strings.Lines(string(maps)) {
		fields := strings.Fields(line)
		area, rights, device := parseSpan(fields[0]), fields[1], fields[3]
		if area.Contains(extent.Of(maps)) {
			goHeap.Store(&area)
		}
		allowed := rights[0] == 'r' && (!write || rights[1] == 'w')
		if area.Start <= wanted.Start && area.Overlaps(wanted) && allowed && (!write || rights[3] == 'p' || inMemory(device)) {
			wanted.Start = area.End
		}
	}
	return wanted.Start >= wanted.End
}

func parseSpan(text string) extent.Span {
	from, to, _ := strings.Cut(text, "-")
	start, _ := strconv.ParseUint(from, 16, 64)
	end, _ := strconv.ParseUint(to, 16, 64)
	return extent.Span{Start: uintptr(start), End: uintptr(end)}
}

// inMemory tells whether a file system, named as in /proc/self/maps, has no
// pages to write back. Those of any other cannot be pinned for writing.
func inMemory(device string) bool {
	major, minor, _ := strings.Cut(device, ":")
	decimal := func(hex string) string {
		n, _ := strconv.ParseUint(hex, 16, 32)
		return strconv.FormatUint(n, 10)
	}
	mounts, _ := os.ReadFile("/proc/self/mountinfo")
	for line := range strings.Lines(string(mounts)) {
		if fields := strings.Fields(line); fields[2] == decimal(major)+":"+decimal(minor) {
			kind := fields[slices.Index(fields, "-")+1]
			return kind == "tmpfs" || kind == "hugetlbfs"
		}
	}
	return true // the kernel's own mount, which holds anonymous shared memory
}
