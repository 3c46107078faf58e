package sim

import (
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// Kernel is a simulated host with its adapters. It is safe for concurrent use,
// and has no goroutine of its own.
type Kernel struct {
	// Control steps the adapters, and makes their work go wrong.
	connectx.Control

	config    Config
	ledger    sys.Ledger
	lockLimit atomic.Int64
	onGap     atomic.Pointer[func(Gap)]

	// mu guards all else, in the Kernel and in every object below it.
	mu        sync.Mutex
	fabric    *connectx.Fabric
	devices   []*device // by position, removed ones included
	lastIndex uint32
	files     map[int]openFile
	sockets   []*socket
	memory    memory
	cm        connectionManager
	syscalls  connectx.Schedule[Syscall, error]

	qps       map[uint32]*qp
	lastUAR   uint32
	registers map[uintptr]*registerPage
	lastPage  *registerPage
}

var _ sys.Kernel = (*Kernel)(nil)

// New starts a simulated host. A nil config means the defaults.
func New(config *Config) *Kernel {
	k := &Kernel{
		config:    config.withDefaults(),
		files:     make(map[int]openFile),
		qps:       make(map[uint32]*qp),
		registers: make(map[uintptr]*registerPage),
	}
	k.fabric = connectx.NewFabric(&k.mu)
	k.Control, k.cm.kernel = k.fabric.Control(), k
	k.SetLockLimit(k.config.LockLimit)
	for position, shape := range k.config.Devices {
		k.devices = append(k.devices, k.newDevice(position, shape.withDefaults(position)))
	}
	return k
}

// Close stops the Kernel. Its error lists what was left open, which it closes,
// and each breach of a provider's Rule that Violations has not returned.
func (k *Kernel) Close() error {
	problems := k.ProviderFaults()
	if left := k.Usage(); left != (Usage{}) {
		problems = append(problems, fmt.Errorf("left open: %v", left))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, f := range slices.Collect(maps.Values(k.files)) {
		f.shut()
	}
	for _, d := range k.devices {
		k.unplug(d)
	}
	// A ring's clean-up holds the Kernel, so a hook that leads to the ring would keep both for ever.
	k.fabric.Close()
	k.syscalls.Hook, k.cm.onEvent = nil, nil
	k.onGap.Store(nil)
	if err := errors.Join(problems...); err != nil {
		return fmt.Errorf("simulated adapter: %w", err)
	}
	return nil
}

const nodeDirectory = "/dev/infiniband/"

// Open implements [sys.Kernel].
func (k *Kernel) Open(path string) (sys.File, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	file, err := k.open(path)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return file, nil
}

func (k *Kernel) open(path string) (sys.File, error) {
	if err := k.syscalls.Decide(Open); err != nil {
		return nil, err
	}
	if k.config.NoRDMA {
		return nil, syscall.ENOENT
	}
	if path == nodeDirectory+cmNode {
		if k.config.CMError != nil {
			return nil, k.config.CMError
		}
		return k.cm.open(), nil
	}
	for _, d := range k.present() {
		if path == nodeDirectory+d.node() {
			if d.OpenError != nil {
				return nil, d.OpenError
			}
			return k.newContext(d), nil
		}
	}
	return nil, syscall.ENOENT
}

// Adopt implements [sys.Kernel].
func (k *Kernel) Adopt(fd int, _ string) (sys.File, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	file, ok := k.files[fd]
	if !ok {
		return nil, os.NewSyscallError("fcntl", syscall.EBADF)
	}
	if err := k.syscalls.Decide(Adopt); err != nil {
		file.shut()
		return nil, os.NewSyscallError("fcntl", err)
	}
	return file, nil
}

// PageSize implements [sys.Kernel].
func (k *Kernel) PageSize() int { return k.config.PageSize }

// LockLimit implements [sys.Kernel].
func (k *Kernel) LockLimit() int64 { return k.lockLimit.Load() }

// SetLockLimit changes RLIMIT_MEMLOCK. What is pinned stays so.
func (k *Kernel) SetLockLimit(bytes int64) { k.lockLimit.Store(bytes) }

// Ledger implements [sys.Kernel].
func (k *Kernel) Ledger() *sys.Ledger { return &k.ledger }

// Release lets go of all that is held: completions, then requests, then
// connection events. For a delay, call it from a timer.
func (k *Kernel) Release() {
	k.Control.Release()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.cm.release()
}

// errnoOf follows cmd_status_to_err, for the statuses that the adapter gives.
func errnoOf(refusal error) error {
	switch refusal {
	case nil:
		return nil
	case connectx.LimitExceeded:
		return syscall.ENOMEM
	}
	return syscall.EINVAL
}

var be = binary.BigEndian

const (
	mask24      = 1<<24 - 1
	segmentSize = 16
)
