package sim

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/sys"
)

// Kernel is a simulated host with its adapters. It is safe for concurrent use,
// and has no goroutine of its own.
type Kernel struct {
	config Config
	ledger sys.Ledger
	paused atomic.Bool

	// mu guards all else, in the Kernel and in every object below it.
	mu         sync.Mutex
	devices    []*device // by position, removed ones included
	lastIndex  uint32
	files      map[int]openFile
	sockets    []*socket
	memory     memory
	cm         connectionManager
	faults     faults
	violations []Violation
	violated   map[Rule]int

	qps        map[uint32]*qp
	ordered    []*qp // by age
	cqs        map[uint32]*cq
	lastNumber uint32
	lastUAR    uint32
	registers  map[uintptr]*registerPage
	lastPage   *registerPage

	watched   []*qp // failed or stalled
	unsettled bool  // a queue pair has failed since they were last served
	ticker    *time.Timer
	tickEvery time.Duration

	// Room for the one request that is being worked on.
	request request
	scatter [][]byte
	pieces  [][]byte
	header  [grhSize]byte
	small   [cqeSize]byte
}

var _ sys.Kernel = (*Kernel)(nil)

// New starts a simulated host. A nil config means the defaults.
func New(config *Config) *Kernel {
	k := &Kernel{
		config:    config.withDefaults(),
		files:     make(map[int]openFile),
		violated:  make(map[Rule]int),
		qps:       make(map[uint32]*qp),
		cqs:       make(map[uint32]*cq),
		registers: make(map[uintptr]*registerPage),
	}
	k.cm.kernel = k
	for position, shape := range k.config.Devices {
		k.devices = append(k.devices, k.newDevice(position, shape.withDefaults(position)))
	}
	return k
}

// Close stops the Kernel. Its error lists what was left open, which it closes,
// and each breach of a provider's Rule that Violations has not returned.
func (k *Kernel) Close() error {
	var problems []error
	if left := k.Usage(); left != (Usage{}) {
		problems = append(problems, fmt.Errorf("left open: %v", left))
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, v := range k.violations {
		if v.Rule >= firstProviderRule {
			problems = append(problems, v)
		}
	}
	for _, f := range slices.Collect(maps.Values(k.files)) {
		f.shut()
	}
	for _, d := range k.devices {
		k.unplug(d)
	}
	if k.ticker != nil {
		k.ticker.Stop()
	}
	// A ring's clean-up holds the Kernel, so a hook that leads to the ring would keep both for ever.
	k.faults.onWork, k.faults.onSyscall, k.faults.onCMEvent = nil, nil, nil
	k.faults.onGap.Store(nil)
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
	if err := k.faults.forSyscall(Open); err != nil {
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
	if err := k.faults.forSyscall(Adopt); err != nil {
		file.shut()
		return nil, os.NewSyscallError("fcntl", err)
	}
	return file, nil
}

// PageSize implements [sys.Kernel].
func (k *Kernel) PageSize() int { return k.config.PageSize }

// LockLimit implements [sys.Kernel].
func (k *Kernel) LockLimit() int64 { return k.config.LockLimit }

// Ledger implements [sys.Kernel].
func (k *Kernel) Ledger() *sys.Ledger { return &k.ledger }

// firstNumber is above the numbers of special queue pairs.
const firstNumber = 0x100

// nextNumber names a queue, or a protection domain. No two live queues share a number.
func (k *Kernel) nextNumber() uint32 {
	for {
		k.lastNumber = max((k.lastNumber+1)%mask24, firstNumber)
		if k.qps[k.lastNumber] == nil && k.cqs[k.lastNumber] == nil {
			return k.lastNumber
		}
	}
}

// without removes an element from a list.
func without[T comparable](list []T, element T) []T {
	if i := slices.Index(list, element); i >= 0 {
		return slices.Delete(list, i, i+1)
	}
	return list
}
