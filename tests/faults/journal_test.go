//go:build linux

package faults

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// journal is what became of every call. It lies in a file that all processes
// of a test map, so it outlives one that is killed. It is safe for concurrent use.
type journal struct {
	lastID    atomic.Uint32
	succeeded [len(shapes)]atomic.Uint64
	// unknown counts the calls that a lost connection ended, and expired those
	// that their deadline did.
	unknown, expired atomic.Uint64
	// complaints counts broken promises. Each is printed by the process that saw it.
	complaints atomic.Uint64
	calls      [1 << 20]entry
}

type entry struct {
	runs    atomic.Uint32
	safe    atomic.Bool
	outcome atomic.Uint32
}

// What the caller was told. Zero is a call whose process was killed.
const (
	toldSuccess = iota + 1
	toldUnknown
	toldNeverSent
)

const journalSize = int(unsafe.Sizeof(journal{}))

func mapJournal(file *os.File) (j *journal, unmap func() error, err error) {
	memory, err := unix.Mmap(int(file.Fd()), 0, journalSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, nil, err
	}
	return (*journal)(unsafe.Pointer(&memory[0])), func() error { return unix.Munmap(memory) }, nil
}

func (j *journal) complain(format string, args ...any) {
	const mostShown = 20
	if j.complaints.Add(1) <= mostShown {
		fmt.Fprintf(os.Stderr, "process %d: %s\n", os.Getpid(), fmt.Sprintf(format, args...))
	}
}

// audit holds what callers were told against what servers did, once all have ended.
func (j *journal) audit() (reruns int, err error) {
	for id := range j.calls[:j.lastID.Load()+1] {
		call := &j.calls[id]
		runs, outcome := call.runs.Load(), call.outcome.Load()
		switch {
		case runs > 1 && !call.safe.Load():
			j.complain("call %d is not marked safe, and ran %d times", id, runs)
		case runs == 0 && outcome == toldSuccess:
			j.complain("call %d succeeded, and never ran", id)
		case runs > 0 && outcome == toldNeverSent:
			j.complain("call %d ran, and its error says that it was never sent", id)
		case runs > 1:
			reruns++
		}
	}
	if j.complaints.Load() > 0 {
		err = errors.New("promises were broken; see the lines that start with \"process\"")
	}
	return reruns, err
}
