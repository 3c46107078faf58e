package uverbs

import (
	"cmp"
	"errors"
	"math"
	"sync"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/provider"
	"github.com/verbena-rdma/verbena/ioctl"
)

const defaultCQDepth = 256

// CQConfig describes a completion queue. Zero fields take their defaults.
type CQConfig struct {
	// Depth is the number of completions that fit; the default is 256. When a
	// queue pair fails, every request on it completes, signalled or not, so
	// make it the sum of the depths of the work queues that it serves.
	Depth int
	// Polling is how Wait spends its time.
	Polling Polling
	// Locker lets several goroutines share the queue and its queue pairs: its
	// holder is their owner. Wait is called with it held and, like sync.Cond,
	// releases it between empty polls and while it sleeps.
	Locker sync.Locker
	// Vector picks the interrupt, modulo the device's CompletionVectors.
	Vector int
}

// CQ is a completion queue. Poll, Wait, Arm and WaitEvent belong to the one
// owner of the queue and its queue pairs, and only one goroutine waits at a
// time. Wake and Close are safe from any goroutine.
type CQ struct {
	ring    provider.CQ
	locker  sync.Locker
	spinner spinner
	waiting bool
	// armed says that an event has been asked for, for any completion, and has
	// not been read: either the next completion raises it, or it is on its way.
	armed   bool
	sleeper sleeper
	object
}

// CreateCQ makes a completion queue, with a completion channel of its own.
func (d *Device) CreateCQ(config CQConfig) (*CQ, error) {
	cq := &CQ{locker: config.Locker, spinner: newSpinner(d, config.Polling)}
	cq.object = object{device: d, kind: kindCQ, owner: cq}
	if err := cq.create("create completion queue", func() error { return cq.build(config) }); err != nil {
		if cq.sleeper.channel != nil {
			_ = cq.sleeper.channel.Close()
		}
		return nil, err
	}
	return cq, nil
}

func (cq *CQ) build(config CQConfig) (err error) {
	d := cq.device
	depth := cmp.Or(config.Depth, defaultCQDepth)
	if err := cmp.Or(
		checkSizes(limit{"Depth", depth, 1, d.attr.MaxCQE}),
		checkRanges(limit{"Polling", int(config.Polling), 0, int(Sleep)}, limit{"Vector", config.Vector, 0, math.MaxInt32}),
	); err != nil {
		return err
	}
	var fd uint32
	if err := d.invoke(abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, abi.Bytes(&abi.IbUverbsCreateCompChannel{}), abi.Bytes(&fd)); err != nil {
		return err
	}
	if cq.sleeper.channel, err = d.kernel.Adopt(int(fd), d.info.Name+" completions"); err != nil {
		return err
	}
	cq.ring, err = d.provider.CreateCQ(depth, func(entries int, in, out []byte, own ...ioctl.Attr) error {
		var granted uint32
		return cq.created(d.channel.Call(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE, append(own,
			ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, &cq.handle),
			ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_CQE, uint32(entries)),
			ioctl.Const(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, cq.id),
			ioctl.FD(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, int(fd)),
			ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, uint32(config.Vector%max(d.attr.CompletionVectors, 1))),
			ioctl.FD(abi.UVERBS_ATTR_CREATE_CQ_EVENT_FD, d.eventFile.Fd()),
			ioctl.Out(abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, abi.Bytes(&granted)),
			ioctl.DriverIn(in), ioctl.DriverOut(out))...))
	})
	return err
}

func (cq *CQ) setGates(reason error) {
	if setGate(cq.ring.Gate(), reason); reason != nil {
		cq.sleeper.interrupt()
	}
}

func (cq *CQ) release() error { return errors.Join(cq.sleeper.close(), cq.ring.Release()) }

// Depth returns the number of completions that fit, at least as many as were
// asked for.
func (cq *CQ) Depth() int { return cq.ring.Depth() }

// Arm asks for one event at the next completion or, with solicitedOnly, at the
// next that is a failure or the receipt of a Solicited message. Completions
// that are already in the queue may raise none, so poll again before WaitEvent.
// Wait does all this itself.
func (cq *CQ) Arm(solicitedOnly bool) error {
	if cq.waiting {
		return cq.device.fail("arm completion queue", errSecondWaiter)
	}
	return cq.arm(solicitedOnly)
}

func (cq *CQ) arm(solicitedOnly bool) error {
	if err := cq.ring.Gate().Err(); err != nil {
		return err
	}
	if !cq.ring.Arm(solicitedOnly) {
		if err := cq.do("arm completion queue", func() error {
			request := abi.IbUverbsReqNotifyCq{CqHandle: cq.handle, SolicitedOnly: uint32(flag(solicitedOnly))}
			return cq.device.invoke(abi.IB_USER_VERBS_CMD_REQ_NOTIFY_CQ, abi.Bytes(&request), nil)
		}); err != nil {
			return err
		}
	}
	cq.armed = !solicitedOnly
	return nil
}

func flag(set bool) uint8 {
	if set {
		return 1
	}
	return 0
}

// Close destroys the queue, once its queue pairs are closed. A wait in
// progress ends with ErrClosed.
func (cq *CQ) Close() error { return cq.close() }
