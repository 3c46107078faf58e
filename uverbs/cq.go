package uverbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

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
	// Vector picks the interrupt, modulo the device's CompletionVectors. Zero spreads
	// queues over the interrupts, so name the first as CompletionVectors.
	Vector int
	// Timestamps makes [CQ.Times] report when each completion was written. A device with
	// no clock gives ErrUnsupported.
	Timestamps bool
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
	var clock provider.Clock
	var flags ioctl.Attr
	if config.Timestamps {
		if clock, err = d.clock(); err != nil {
			return err
		}
		flags = ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_FLAGS, abi.IB_UVERBS_CQ_FLAGS_TIMESTAMP_COMPLETION)
	}
	var fd uint32
	if err := d.invoke(abi.IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, abi.Bytes(&abi.IbUverbsCreateCompChannel{}), abi.Bytes(&fd)); err != nil {
		return err
	}
	if cq.sleeper.channel, err = d.kernel.Adopt(int(fd), d.info.Name+" completions"); err != nil {
		return err
	}
	command := func(entries int, in, out []byte, own ...ioctl.Attr) error {
		var granted uint32
		return cq.created(d.channel.Call(abi.UVERBS_OBJECT_CQ, abi.UVERBS_METHOD_CQ_CREATE, append(own,
			ioctl.NewHandle(abi.UVERBS_ATTR_CREATE_CQ_HANDLE, &cq.handle),
			ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_CQE, uint32(entries)),
			ioctl.Const(abi.UVERBS_ATTR_CREATE_CQ_USER_HANDLE, cq.id),
			ioctl.FD(abi.UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL, int(fd)),
			ioctl.Uint32(abi.UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, d.vector(config.Vector)),
			ioctl.FD(abi.UVERBS_ATTR_CREATE_CQ_EVENT_FD, d.eventFile.Fd()),
			ioctl.Out(abi.UVERBS_ATTR_CREATE_CQ_RESP_CQE, abi.Bytes(&granted)),
			flags, ioctl.DriverIn(in), ioctl.DriverOut(out))...))
	}
	if config.Timestamps {
		cq.ring, err = clock.CreateTimedCQ(depth, command)
	} else {
		cq.ring, err = d.provider.CreateCQ(depth, command)
	}
	return err
}

// The turns begin at random, so that processes with one queue each spread too.
var (
	firstVector = rand.Uint32()
	vectorTurns atomic.Uint32
)

// vector spreads over no more interrupts than there are processors, as Linux does.
func (d *Device) vector(chosen int) uint32 {
	vectors := max(d.attr.CompletionVectors, 1)
	if chosen != 0 {
		return uint32(chosen % vectors)
	}
	return (firstVector + vectorTurns.Add(1)) % uint32(min(vectors, runtime.NumCPU()))
}

// moderate is the kernel's IB_CQ_MODERATE.
const moderate = 1

// Moderate makes the device hold an interrupt back until count completions have come, or
// period has passed since the first. It saves wake-ups, delays a sleeping Wait by up to
// period, and does not affect polling. Zero for both ends it. A device that cannot do it
// gives ErrUnsupported. It is safe from any goroutine.
func (cq *CQ) Moderate(count int, period time.Duration) error {
	return cq.do("moderate completion queue", func() error {
		switch attr := &cq.device.attr; {
		case attr.MaxModerationCount == 0:
			return fmt.Errorf("%w: the device cannot hold interrupts back", ErrUnsupported)
		case count == 0 && period == 0:
		case count < 1 || count > attr.MaxModerationCount || period < time.Microsecond || period > attr.MaxModerationPeriod:
			return invalid("the count is %d and the period %v; give 1 to %d and 1µs to %v, or zero for both",
				count, period, attr.MaxModerationCount, attr.MaxModerationPeriod)
		}
		request := abi.IbUverbsExModifyCq{
			CqHandle: cq.handle, AttrMask: moderate, Attr: abi.IbUverbsCqModeration{CqCount: uint16(count), CqPeriod: uint16(period.Microseconds())},
		}
		return cq.device.invoke(extendedCommand|abi.IB_USER_VERBS_EX_CMD_MODIFY_CQ, abi.Bytes(&request), nil)
	})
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
