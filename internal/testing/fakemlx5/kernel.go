// Package fakemlx5 is the kernel of an mlx5 adapter that does nothing. It
// answers commands, keeps a log of them, and shows the queues that they made;
// the caller plays the adapter. Verbena and libmlx5 both run on it, to be
// compared and timed. Use one Kernel from one goroutine, for one open device.
package fakemlx5

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"time"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/sim"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// Shape is how a device differs from the usual ConnectX on RoCE v2.
type Shape struct {
	NoWriteCombining bool
	// LargePages makes them 64 KiB, with 16 UARs in each.
	LargePages bool
	// CQEVersion0 has completions name a queue pair by its number.
	CQEVersion0 bool
	InfiniBand  bool
	// Extras adds a clock, moderation and enhanced connection establishment.
	Extras bool
	// FirstUAR is the id of the first page of registers.
	FirstUAR uint32
}

// Kernel is a sys.Kernel. It borrows its device list and its memory from a
// simulated one.
type Kernel struct {
	*sim.Kernel
	shape Shape

	// CQs, QPs and SRQs are in the order of their creation.
	CQs  []*CQ
	QPs  []*QP
	SRQs []*SRQ

	log      []byte
	handles  map[uint32]uint32 // the next, for each command
	uarPages [][]byte
	files    []*file
}

// New returns a kernel with one device, mlx5_0.
func New(shape Shape) *Kernel {
	pageSize := uarSize
	if shape.LargePages {
		pageSize = 64 << 10
	}
	return &Kernel{Kernel: sim.New(&sim.Config{PageSize: pageSize}), shape: shape, handles: map[uint32]uint32{}}
}

// TakeLog returns a line for each command since the last call that made,
// changed or destroyed an object. The lines leave out addresses and all else
// that a library is free to choose.
func (k *Kernel) TakeLog() []byte {
	log := k.log
	k.log = nil
	return log
}

// DoorbellHook is nil, as on an adapter.
func (*Kernel) DoorbellHook() sys.DoorbellHook { return nil }

// Open opens the device, whatever the path.
func (k *Kernel) Open(string) (sys.File, error) { return k.newFile(), nil }

// Adopt returns an event file that a command made.
func (k *Kernel) Adopt(fd int, _ string) (sys.File, error) {
	if index := fd - firstFd; index >= 0 && index < len(k.files) {
		return k.files[index], nil
	}
	return nil, syscall.EBADF
}

// ClockRule is that of a clock at 156.25 MHz, which is about to wrap.
var ClockRule = abi.Mlx5IbClockInfo{Sign: 2, Nsec: 1_700_000_000e9, Cycles: 1<<41 - 1000, Frac: 0x9abcdef, Mult: 1717986918, Shift: 28, Mask: 1<<41 - 1}

// firstFd is beyond any real descriptor.
const firstFd = 1 << 30

// file is the device, or one of its event files.
type file struct {
	kernel  *Kernel
	fd      int
	events  chan []byte
	closing sync.Once
}

func (k *Kernel) newFile() *file {
	f := &file{kernel: k, fd: firstFd + len(k.files), events: make(chan []byte, 1)}
	k.files = append(k.files, f)
	return f
}

func (f *file) Fd() int                       { return f.fd }
func (*file) Write([]byte) error              { return errors.ErrUnsupported }
func (*file) WriteBrief([]byte) error         { return errors.ErrUnsupported }
func (*file) WriteWhenReadable([]byte) error  { return errors.ErrUnsupported }
func (*file) SetReadDeadline(time.Time) error { return nil }

func (f *file) Ioctl(_ uintptr, arg unsafe.Pointer) error { return f.kernel.run(parseCommand(arg)) }

func (f *file) Read(event []byte) (int, error) {
	if next, open := <-f.events; open {
		return copy(event, next), nil
	}
	return 0, os.ErrClosed
}

func (f *file) Map(offset int64, length int, _ sys.MapAccess) ([]byte, error) {
	k := f.kernel
	if int(offset)/k.PageSize() == abi.MLX5_IB_MMAP_CLOCK_INFO<<8 {
		page, err := k.MapAnonymous(length)
		copy(page, abi.Bytes(&ClockRule))
		return page, err
	}
	if index := int(offset) / k.PageSize(); index < len(k.uarPages) && length == k.PageSize() {
		return k.uarPages[index], nil
	}
	return nil, syscall.EINVAL
}

func (f *file) Close() error {
	f.closing.Do(func() { close(f.events) })
	return nil
}
