package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/emulator/guest"
)

// kernelCounts is what some work has cost the kernel. In a guest that is the whole machine's
// work, and on the host this process's, where system calls cannot be counted.
type kernelCounts struct{ syscalls, switches float64 }

func (k kernelCounts) String() string {
	if !guest.Inside() {
		return digits(k.switches) + " sw"
	}
	return digits(k.syscalls) + " sys " + digits(k.switches) + " sw"
}

// tally counts between its begin and its end. A nil one does nothing, since counting system
// calls slows them, and is done in a round of its own.
type tally struct {
	events []int // one for each processor
	start  kernelCounts
	each   kernelCounts
	ended  bool
	err    error
}

// counting is set during that round.
var counting *tally

// countKernel runs a measurement of so many operations, unless it tells its own.
func countKernel(m measurement, operations float64) (kernelCounts, error) {
	t := new(tally)
	defer func() { counting = nil }()
	if guest.Inside() {
		defer onOneProcessor(t.close)
		var err error
		if onOneProcessor(func() { err = t.watchSyscalls() }); err != nil {
			return kernelCounts{}, fmt.Errorf("count system calls: %w", err)
		}
	}
	counting = t
	t.begin()
	_, err := m()
	if !t.ended {
		t.end(operations)
	}
	return t.each, errors.Join(err, t.err)
}

// onOneProcessor keeps every program off the other processors while f runs. Switching a
// tracepoint patches the kernel's code, and QEMU can crash a processor that runs it meanwhile.
func onOneProcessor(f func()) {
	var all, first unix.CPUSet
	_ = unix.SchedGetaffinity(0, &all)
	first.Set(0)
	confinePrograms(&first)
	defer confinePrograms(&all)
	f()
}

func confinePrograms(allowed *unix.CPUSet) {
	tasks, _ := filepath.Glob("/proc/[0-9]*/task/*")
	for _, task := range tasks {
		if _, err := os.Readlink(task + "/exe"); err == nil { // the kernel's threads have none
			id, _ := strconv.Atoi(filepath.Base(task))
			_ = unix.SchedSetaffinity(id, allowed) // it may have ended
		}
	}
}

func (t *tally) close() {
	for _, fd := range t.events {
		_ = unix.Close(fd)
	}
}

func (t *tally) watchSyscalls() error {
	const tracing = "/sys/kernel/tracing"
	_ = unix.Mount("none", tracing, "tracefs", 0, "") // it may be there already
	id, err := numberAfter(tracing+"/events/raw_syscalls/sys_enter/id", "")
	for cpu := 0; cpu < runtime.NumCPU() && err == nil; cpu++ {
		var fd int
		attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_TRACEPOINT, Size: uint32(unsafe.Sizeof(unix.PerfEventAttr{})), Config: uint64(id)}
		if fd, err = unix.PerfEventOpen(&attr, -1, cpu, -1, unix.PERF_FLAG_FD_CLOEXEC); err == nil {
			t.events = append(t.events, fd)
		}
	}
	return err
}

func (t *tally) read() (k kernelCounts) {
	var err error
	if guest.Inside() {
		k.switches, err = numberAfter("/proc/stat", "\nctxt ")
	} else {
		var usage unix.Rusage
		err = unix.Getrusage(unix.RUSAGE_SELF, &usage)
		k.switches = float64(usage.Nvcsw + usage.Nivcsw)
	}
	for _, fd := range t.events {
		var count [8]byte
		_, readErr := unix.Read(fd, count[:])
		k.syscalls, err = k.syscalls+float64(binary.NativeEndian.Uint64(count[:])), errors.Join(err, readErr)
	}
	t.err = errors.Join(t.err, err)
	return k
}

func (t *tally) begin() {
	if t != nil {
		t.start = t.read()
	}
}

func (t *tally) end(operations float64) {
	if t != nil {
		now := t.read()
		t.each, t.ended = kernelCounts{(now.syscalls - t.start.syscalls) / operations, (now.switches - t.start.switches) / operations}, true
	}
}
