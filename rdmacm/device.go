package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/rdmanl"
	"github.com/verbena-rdma/verbena/uverbs"
)

// checkInterval is how often the open devices are checked.
//
// If rdma_cm was loaded before ib_uverbs, deleting an rxe device sends no event
// and waits for its users to close it. The one sign that reaches every
// container is that the device has left the kernel's list.
const checkInterval = time.Second

// device is an open device and the number of connections on it.
type device struct {
	*uverbs.Device
	borrowed bool // the program opened it, and will close it
	lastMTU  atomic.Pointer[portMTU]
	users    int             // guarded by deviceSet.mu
	present  context.Context // ends when the device is removed
	remove   context.CancelFunc
}

// gone also covers a card that has failed for good, and yet is still listed.
func (d *device) gone() bool {
	select {
	case <-d.Removed():
		d.remove()
	default:
	}
	return d.present.Err() != nil
}

// deviceSet opens each device once. One that has no connection left stays open
// until the next check, so that a server does not open it for every client.
type deviceSet struct {
	mu      sync.Mutex
	open    []*device
	netlink *rdmanl.Conn
	timer   *time.Timer // of the next check; nil while no device is open
}

// acquire returns the device that has an index. If own is not nil, it must be that one.
func (s *deviceSet) acquire(index uint32, own *uverbs.Device) (*device, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, d := range s.open {
		if d.Index() == index && !d.gone() && (d.Device == own || own == nil && !d.borrowed) {
			d.users++
			return d, nil
		}
	}
	names, err := s.names()
	if err != nil {
		return nil, err
	}
	name, ok := names[index]
	if !ok {
		return nil, uverbs.ErrDeviceRemoved
	}
	d := &device{Device: own, borrowed: own != nil, users: 1}
	if own == nil {
		d.Device, err = uverbs.Open(name)
	} else if own.Index() != index {
		err = fmt.Errorf("the path leads over %s, and Config.Device is %s", name, own.Name())
	}
	if err != nil {
		return nil, err
	}
	d.present, d.remove = context.WithCancel(context.Background())
	s.open = append(s.open, d)
	if s.timer == nil {
		s.timer = time.AfterFunc(checkInterval, s.check)
	}
	return d, nil
}

func (s *deviceSet) release(d *device) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	d.users--
	if !d.gone() {
		return nil
	}
	return s.closeUnused()
}

// names lists the kernel's devices by index.
func (s *deviceSet) names() (map[uint32]string, error) {
	if s.netlink == nil {
		conn, err := rdmanl.Dial()
		if err != nil {
			return nil, err
		}
		s.netlink = conn
	}
	listed, err := s.netlink.Devices()
	names := make(map[uint32]string, len(listed))
	for _, d := range listed {
		names[d.Index] = d.Name
	}
	return names, err
}

func (s *deviceSet) check() {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.closeUnused() // nobody is left to tell
	if len(s.open) == 0 {
		s.timer = nil
		return
	}
	s.timer.Reset(checkInterval)
	names, err := s.names()
	for _, d := range s.open {
		if _, listed := names[d.Index()]; d.gone() || err == nil && !listed {
			d.remove()
		}
	}
}

func (s *deviceSet) closeUnused() (err error) {
	s.open = slices.DeleteFunc(s.open, func(d *device) bool {
		if d.users == 0 && !d.borrowed {
			err = errors.Join(err, d.Close())
		}
		return d.users == 0
	})
	return err
}

// close is for when no connection is left.
func (s *deviceSet) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.timer != nil {
		s.timer.Stop()
	}
	err := s.closeUnused()
	if s.netlink != nil {
		err = errors.Join(err, s.netlink.Close())
	}
	return err
}
