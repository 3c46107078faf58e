package sys

import (
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// hostFile is a descriptor in Go's netpoller.
type hostFile struct {
	*os.File
	raw    syscall.RawConn
	reader reader

	// open keeps fd from being closed, and its number reused, under a command.
	// RawConn.Control does the same but allocates, and rxe's doorbell is one.
	open sync.RWMutex
	fd   int
}

const closedFd = -1

func newHostFile(fd int, name string) (File, error) {
	file := os.NewFile(uintptr(fd), name)
	raw, err := file.SyscallConn()
	if err != nil {
		_ = file.Close()
		return nil, err
	}
	return &hostFile{File: file, raw: raw, fd: fd}, nil
}

func (f *hostFile) Fd() int {
	f.open.RLock()
	defer f.open.RUnlock()
	return f.fd
}

func (f *hostFile) Ioctl(request uintptr, arg unsafe.Pointer) error {
	f.open.RLock()
	defer f.open.RUnlock()
	for f.fd != closedFd {
		switch _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(f.fd), request, uintptr(arg)); errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return errno
		}
	}
	return os.ErrClosed
}

func (f *hostFile) Write(command []byte) error {
	f.open.RLock()
	defer f.open.RUnlock()
	if f.fd == closedFd {
		return os.ErrClosed
	}
	_, err := unix.Write(f.fd, command)
	return err
}

func (f *hostFile) WriteBrief(command []byte) (err error) {
	f.open.RLock()
	if f.fd == closedFd {
		err = os.ErrClosed
	} else if _, _, errno := unix.RawSyscall(unix.SYS_WRITE, uintptr(f.fd), uintptr(unsafe.Pointer(&command[0])), uintptr(len(command))); errno != 0 {
		err = errno
	}
	f.open.RUnlock()
	return err
}

func (f *hostFile) WriteWhenReadable(command []byte) error {
	var result error
	err := f.raw.Read(func(fd uintptr) bool {
		_, result = unix.Write(int(fd), command)
		return result != unix.EAGAIN
	})
	switch {
	case err == nil:
		return result
	case f.Fd() == closedFd:
		return os.ErrClosed
	}
	return err
}

func (f *hostFile) Map(offset int64, length int, access MapAccess) ([]byte, error) {
	f.open.RLock()
	defer f.open.RUnlock()
	if f.fd == closedFd {
		return nil, os.ErrClosed
	}
	protection := [...]int{ReadWrite: readWrite, WriteOnly: unix.PROT_WRITE, ReadOnly: unix.PROT_READ}[access]
	return mmap(f.fd, offset, nil, length, protection, unix.MAP_SHARED)
}

func (f *hostFile) Close() error {
	f.open.Lock()
	f.fd = closedFd
	f.open.Unlock()
	return f.File.Close()
}
