package frwr

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/uverbs"
)

var errSendOnly = fmt.Errorf("frwr: %w: the buffer was adopted as ReadOnly, so it can only be sent", syscall.EFAULT)

// AdoptConfig holds the settings of [Adopt]. A nil one means the defaults.
type AdoptConfig struct {
	// ReadOnly is for memory that will only be sent. Linux pins a read-only mapping for
	// nothing else, nor the shared mapping of a file on disk.
	ReadOnly bool
	// Domains register all of the memory now, and keep it so until it is released or they
	// are closed. Any other domain registers it at its first use, as it does an arena's,
	// and only if its share of locked memory allows.
	Domains []*Domain
}

// Adopted is memory of the program's own that counts as an [Arena]'s. It is safe for
// concurrent use.
type Adopted struct {
	slab *slab
	// users counts its registrations, and one more until Release.
	users   atomic.Int32
	release sync.Once
	unused  chan struct{} // closed when there are no users
}

// Adopt makes any part of memory, such as a mapped file or huge pages, travel as an arena's
// buffers do. It refuses memory that Linux will not pin. With no Domains it learns that by
// trying the first and the last byte on some device.
//
// Until [Adopted.Release] has returned nil, the memory must stay mapped to the same pages:
// do not unmap it, discard its pages, or truncate its file.
func Adopt(memory []byte, config *AdoptConfig) (*Adopted, error) {
	config = cmp.Or(config, &AdoptConfig{})
	if len(memory) == 0 {
		return nil, errors.New("frwr: there is no memory to adopt")
	}
	a := &Adopted{unused: make(chan struct{})}
	a.slab = &slab{memory: memory, base: address(memory), adopted: a, readOnly: config.ReadOnly}
	a.users.Store(1)
	var err error
	if len(config.Domains) == 0 {
		err = tryPinning(memory, config.ReadOnly)
	}
	if err == nil {
		err = a.slab.listAlone()
	}
	for _, d := range config.Domains {
		if err != nil {
			break
		}
		if err = d.keep(a.slab); err != nil {
			a.slab.drop()
		}
	}
	switch {
	case errors.Is(err, syscall.EFAULT) && !config.ReadOnly:
		return nil, fmt.Errorf("frwr: %w: Linux will not pin this memory for writing; "+
			"adopt a read-only mapping, or the shared mapping of a file on disk, as ReadOnly", syscall.EFAULT)
	case errors.Is(err, syscall.EFAULT):
		return nil, fmt.Errorf("frwr: %w: Linux will not pin this memory; it is unreadable or beyond the end of its file, "+
			"or a read-only shared mapping on an older kernel", syscall.EFAULT)
	case err != nil:
		return nil, fmt.Errorf("frwr: adopt %d bytes: %w", len(memory), err)
	}
	return a, nil
}

// tryPinning may take any device, since the rules are those of Linux.
func tryPinning(memory []byte, readOnly bool) error {
	device, err := uverbs.Open("")
	if err != nil {
		return err
	}
	access := uverbs.LocalWrite
	if readOnly {
		access = 0
	}
	pd, err := device.AllocPD()
	for _, at := range []int{0, len(memory) - 1} {
		if err == nil {
			_, err = pd.Register(memory[at:][:1], access)
		}
	}
	return errors.Join(err, device.Close())
}

// Release gives the memory back. Start no more operations on it. Once Release has returned
// nil, nothing has it pinned and no peer can reach it. If ctx ends while operations still
// use it, call Release again.
func (a *Adopted) Release(ctx context.Context) error {
	a.release.Do(func() {
		a.slab.drop()
		a.leave()
	})
	select {
	case <-a.unused:
	case <-ctx.Done():
		if a.users.Load() > 0 {
			return fmt.Errorf("frwr: operations still use the adopted memory: %w", context.Cause(ctx))
		}
	}
	return nil
}

// enter comes before a registration, and reports false if the memory has been given back.
// Like leave, it does nothing to nil, which stands for an arena's memory.
func (a *Adopted) enter() bool { return a == nil || addUnlessZero(&a.users) }

func (a *Adopted) leave() {
	if a != nil && a.users.Add(-1) == 0 {
		close(a.unused)
	}
}
