package sim

import (
	"os"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// openFile is an entry of the descriptor table.
type openFile interface {
	sys.File
	// shut is Close, with the Kernel locked.
	shut()
}

// file is what all descriptors share, and refuses what a kind does not offer.
type file struct {
	kernel  *Kernel
	fd      int
	closed  bool
	onClose func()

	ready    sync.Cond
	deadline time.Time
	expired  bool
	timer    *time.Timer
}

// firstFd is far from the host's descriptors, so that a mix-up shows.
const firstFd = 1000

// install gives f, which is part of whole, the lowest free descriptor.
func (k *Kernel) install(whole openFile, f *file, onClose func()) {
	f.kernel, f.onClose, f.ready.L = k, onClose, &k.mu
	for f.fd = firstFd; k.files[f.fd] != nil; {
		f.fd++
	}
	k.files[f.fd] = whole
}

func (f *file) Fd() int {
	f.kernel.mu.Lock()
	defer f.kernel.mu.Unlock()
	if f.closed {
		return -1
	}
	return f.fd
}

func (f *file) Close() error {
	return f.do(func() error {
		f.shut()
		return nil
	})
}

func (f *file) shut() {
	f.closed = true
	delete(f.kernel.files, f.fd)
	if f.timer != nil {
		f.timer.Stop()
	}
	f.ready.Broadcast()
	f.onClose()
}

// do runs a system call on an open file.
func (f *file) do(call func() error) error {
	f.kernel.mu.Lock()
	defer f.kernel.mu.Unlock()
	if f.closed {
		return os.ErrClosed
	}
	return call()
}

// await repeats a system call that fails with EAGAIN, as the netpoller does.
func (f *file) await(call func() error) error {
	f.kernel.mu.Lock()
	defer f.kernel.mu.Unlock()
	for {
		switch {
		case f.closed:
			return os.ErrClosed
		case f.expired:
			return os.ErrDeadlineExceeded
		}
		if err := call(); err != errAgain {
			return err
		}
		f.ready.Wait()
	}
}

var errAgain error = syscall.EAGAIN

func (f *file) SetReadDeadline(t time.Time) error {
	return f.do(func() error {
		f.deadline = t
		f.checkDeadline()
		return nil
	})
}

func (f *file) checkDeadline() {
	if f.expired = false; f.deadline.IsZero() {
		return
	}
	switch left := time.Until(f.deadline); {
	case left <= 0:
		f.expired = true
		f.ready.Broadcast()
	case f.timer != nil:
		f.timer.Reset(left)
	default:
		f.timer = time.AfterFunc(left, func() {
			f.kernel.mu.Lock()
			defer f.kernel.mu.Unlock()
			f.checkDeadline()
		})
	}
}

func (f *file) refuse(errno syscall.Errno) error { return f.do(func() error { return errno }) }

func (f *file) Ioctl(uintptr, unsafe.Pointer) error { return f.refuse(syscall.ENOTTY) }
func (f *file) Write([]byte) error                  { return f.refuse(syscall.EINVAL) }
func (f *file) WriteBrief([]byte) error             { return f.refuse(syscall.EINVAL) }
func (f *file) WriteWhenReadable([]byte) error      { return f.refuse(syscall.EINVAL) }
func (f *file) Read([]byte) (int, error)            { return 0, f.refuse(syscall.EINVAL) }

func (f *file) Map(int64, int, sys.MapAccess) ([]byte, error) { return nil, f.refuse(syscall.ENODEV) }
