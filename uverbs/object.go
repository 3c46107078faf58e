package uverbs

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/ioctl"
)

// kind is a type of kernel object. Each can be destroyed once those before it are.
type kind uint8

const (
	kindMW kind = iota
	kindQP
	kindAH
	kindSRQ
	kindCQ
	kindMR
	kindPD
)

// Every destroy method numbers its attributes alike.
const (
	destroyHandle   = abi.UVERBS_ATTR_DESTROY_QP_HANDLE
	destroyResponse = abi.UVERBS_ATTR_DESTROY_QP_RESP
)

var kinds = [...]struct {
	name            string
	object, destroy uint16
	response        int // bytes of event counts, which the kernel insists on giving
}{
	kindMW:  {"memory window", abi.UVERBS_OBJECT_MW, abi.UVERBS_METHOD_MW_DESTROY, 0},
	kindQP:  {"queue pair", abi.UVERBS_OBJECT_QP, abi.UVERBS_METHOD_QP_DESTROY, 4},
	kindAH:  {"address handle", abi.UVERBS_OBJECT_AH, abi.UVERBS_METHOD_AH_DESTROY, 0},
	kindMR:  {"memory region", abi.UVERBS_OBJECT_MR, abi.UVERBS_METHOD_MR_DESTROY, 0},
	kindSRQ: {"shared receive queue", abi.UVERBS_OBJECT_SRQ, abi.UVERBS_METHOD_SRQ_DESTROY, 4},
	kindCQ:  {"completion queue", abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_DESTROY, 8},
	kindPD:  {"protection domain", abi.UVERBS_OBJECT_PD, abi.UVERBS_METHOD_PD_DESTROY, 0},
}

func (k kind) String() string { return kinds[k].name }

// The objects that have a part outside the kernel implement these.
type (
	// gated is told why its data path must refuse work, or nil if it need not.
	gated interface{ setGates(reason error) }
	// releaser frees what the kernel's object was using.
	releaser interface{ release() error }
)

// object is the life of anything that the kernel has a handle for.
type object struct {
	device  *Device
	kind    kind
	owner   any // the PD, MR and so on that embeds this
	parents []*object
	id      uint64 // names it in events; never reused, unlike the handle
	handle  uint32
	exists  bool // the creating command has succeeded

	// mu is held across each command on the handle: the kernel refuses to
	// destroy an object under a command, and then reuses its handle.
	mu        sync.Mutex
	destroyed bool
	closed    bool // Close has succeeded, which may come after Device.Close

	// Guarded by the device's mu.
	users   int
	closing bool
}

// create makes o, whose device, kind, owner and parents are set. The build
// function calls o.created as soon as the kernel has the object.
func (o *object) create(op string, build func() error) error {
	d := o.device
	return d.do(op, func() error {
		if err := o.holdParents(); err != nil {
			return err
		}
		o.mu.Lock()
		defer o.mu.Unlock()
		if err := build(); err != nil {
			if o.exists {
				_ = o.destroyInKernel()
			}
			o.forget()
			return err
		}
		d.mu.Lock()
		d.objects[o.id] = o
		d.mu.Unlock()
		if d.isRemoved() {
			o.setGatesTo(ErrDeviceRemoved)
		}
		return nil
	})
}

// Handle is the kernel's name for the object, for [Device.Command]. It is valid until Close.
func (o *object) Handle() uint32 { return o.handle }

// created passes on the result of the creating command.
func (o *object) created(err error) error {
	o.exists = err == nil
	return err
}

func (o *object) holdParents() error {
	d := o.device
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, parent := range o.parents {
		if parent.device != d {
			return invalid("the %v belongs to another open device", parent.kind)
		}
		if parent.closing {
			return fmt.Errorf("the %v is %w", parent.kind, ErrClosed)
		}
	}
	for _, parent := range o.parents {
		parent.users++
	}
	d.lastID++
	o.id = d.lastID
	return nil
}

// forget undoes holdParents, and takes o off the device's list.
func (o *object) forget() {
	d := o.device
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.objects, o.id)
	for _, parent := range o.parents {
		parent.users--
	}
}

// do runs commands on the handle of an object that is still alive.
func (o *object) do(op string, commands func() error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	err := o.device.unusable()
	if o.destroyed {
		err = ErrClosed
	}
	if err == nil {
		err = commands()
	}
	return o.device.fail(op, err)
}

// setGatesTo needs o.mu.
func (o *object) setGatesTo(reason error) {
	if g, ok := o.owner.(gated); ok {
		g.setGates(o.device.fail("use "+o.kind.String(), reason))
	}
}

// shut makes the data path of a living object fail from now on.
func (o *object) shut(reason error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !o.destroyed {
		o.setGatesTo(reason)
	}
}

func (o *object) close() error {
	o.mu.Lock()
	defer o.mu.Unlock()
	var err error
	switch {
	case o.closed:
		err = ErrClosed
	case !o.destroyed:
		if err = o.beginClosing(); err == nil {
			err = o.destroy()
		}
	}
	if o.closed = o.destroyed; err != nil {
		return o.device.fail("close "+o.kind.String(), err)
	}
	return nil
}

// orphan ends an object for Device.Close, unless that has been done.
func (o *object) orphan(end func(*object) error) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.destroyed {
		return nil
	}
	return end(o)
}

var errUnderWindows = fmt.Errorf("%w: first close or invalidate the memory windows that are bound to it", ErrBusy)

// beginClosing keeps new objects from using o, unless some already do.
func (o *object) beginClosing() error {
	if qp, ok := o.owner.(*QP); ok && qp.hasWindows() {
		return errUnderWindows
	}
	d := o.device
	d.mu.Lock()
	defer d.mu.Unlock()
	if o.users == 0 {
		o.closing = true
		return nil
	}
	var users []string
	for _, other := range d.objects {
		if name := "its " + other.kind.String() + "s"; slices.Contains(other.parents, o) && !slices.Contains(users, name) {
			users = append(users, name)
		}
	}
	if users == nil {
		return fmt.Errorf("%w: another goroutine is making an object from it", ErrBusy)
	}
	slices.Sort(users)
	return fmt.Errorf("%w: first close %s", ErrBusy, strings.Join(users, " and "))
}

func (o *object) destroy() error {
	// A ring must not be written once the kernel has let go of it.
	o.setGatesTo(ErrClosed)
	if err := o.destroyInKernel(); err != nil && !o.device.isRemoved() && !o.device.provesRemoval(err) {
		return o.cancelClosing(err)
	}
	return o.releaseLocal()
}

// releaseLocal frees our part of an object that the kernel no longer has.
func (o *object) releaseLocal() error {
	o.destroyed = true
	var err error
	if r, ok := o.owner.(releaser); ok {
		err = r.release()
	}
	o.forget()
	return err
}

// cancelClosing makes an object usable again, after the kernel has refused to destroy it.
func (o *object) cancelClosing(refusal error) error {
	o.setGatesTo(o.device.unusable())
	o.device.mu.Lock()
	o.closing = false
	o.device.mu.Unlock()
	// Only the device knows where windows are bound. These are rxe's answers.
	if o.device.isSoftware() && (o.kind == kindQP && errors.Is(refusal, syscall.EBUSY) || o.kind == kindMR && errors.Is(refusal, syscall.EINVAL)) {
		return errUnderWindows
	}
	return refusal
}

func (o *object) destroyInKernel() error {
	k := &kinds[o.kind]
	var counts [8]byte
	return o.device.channel.Call(k.object, k.destroy, ioctl.Handle(destroyHandle, o.handle), ioctl.Out(destroyResponse, counts[:k.response]))
}

func setGate(gate *provider.Gate, reason error) {
	if reason == nil {
		gate.Open()
	} else {
		gate.Shut(reason)
	}
}
