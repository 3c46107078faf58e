package rdmacm

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	// NoRetries makes the first failure final, as Config.Retries or Config.RNRRetries.
	NoRetries = -1
	// NoReads rules out RDMA Reads and atomics in one direction, as a depth in Params.
	NoReads = -1

	// DefaultTimeout stands for a Config.Timeout of zero.
	DefaultTimeout = 30 * time.Second
)

// The most private data that each message carries.
const (
	MaxDialData   = 56
	MaxAcceptData = 196
	MaxRejectData = 148
)

const (
	// maxRetries is one short of the field's largest value, which means
	// "forever" for RNR retries, and on rxe for transport retries as well.
	maxRetries = 6
	// With maxRetries, defaultRNRDelay outlasts a pause of a second.
	defaultRNRDelay = 245760 * time.Microsecond
	maxRNRDelay     = 655360 * time.Microsecond
	// The acknowledgement timeout is ackTimeoutUnit << code.
	ackTimeoutUnit = 4096 * time.Nanosecond
	maxAckTimeout  = time.Hour
)

// Config adjusts connections. A nil or zero Config means the defaults.
type Config struct {
	// Device makes connections use a device that the program has opened, so that its
	// domains and regions outlive them. Dial then leaves from that device, and a
	// listener refuses requests on any other. By default they share one that is open
	// only while they are.
	Device *uverbs.Device
	// Source is the local address to dial from, which also picks the device.
	// By default it follows from the route to the peer. Listen ignores it.
	Source netip.Addr
	// TOS is the IP traffic class of this side's packets: the DSCP times four,
	// plus the ECN bits. A lossless RoCE fabric usually needs one. By default a
	// dialled connection takes the host's setting, and an accepted one the peer's.
	TOS uint8
	// MTU lowers the payload of a packet for a dialled connection: 256, 512, 1024, 2048 or
	// 4096 bytes. It is for a switch, or a peer that is not Verbena, with smaller frames
	// than this host's interface.
	MTU int
	// AckTimeout is how long a packet may go unacknowledged before it is sent
	// again. It is rounded up to 4.096 µs times a power of two. By default the
	// kernel derives it from the path.
	AckTimeout time.Duration
	// Retries is how often a packet is sent again before the queue pair fails:
	// 1 to 6, or NoRetries. Zero means 6.
	Retries int
	// RNRRetries is the same for a Send that finds no receive posted. It applies
	// to this side, and is asked of the peer.
	RNRRetries int
	// RNRDelay is how long the peer waits before each of those tries, when this side has
	// no receive posted. It is rounded up to a time that InfiniBand has, from 10 µs to
	// 655 ms. The default is 246 ms.
	RNRDelay time.Duration
	// Timeout bounds Dial and Conn.Accept when their context has no deadline.
	// Zero means DefaultTimeout.
	Timeout time.Duration
}

// Params is what one side tells the other while they connect.
type Params struct {
	// PrivateData is passed to the peer's program. It arrives padded with
	// zeros, to MaxDialData or MaxAcceptData bytes.
	PrivateData []byte
	// ResponderResources is the most RDMA Reads and atomics that the peer may
	// have outstanding here, and InitiatorDepth the most that this side may have
	// outstanding there. Each is lowered to a power of two that the device and
	// the peer allow. Zero means as many as they allow, and NoReads none.
	ResponderResources, InitiatorDepth int
	// Undo, if the setup function of [Dial] returns one, closes all that it made. Dial can
	// then go on to an address on another device: it calls Undo, and setup again.
	Undo func()
}

// checked returns a copy of c that is known to be valid.
func (c *Config) checked() (Config, error) {
	if c == nil {
		return Config{}, nil
	}
	for _, count := range []int{c.Retries, c.RNRRetries} {
		if count < NoRetries || count > maxRetries {
			return Config{}, fmt.Errorf("a retry count of %d is out of range: use 1 to %d, or NoRetries", count, maxRetries)
		}
	}
	if c.AckTimeout < 0 || c.AckTimeout > maxAckTimeout {
		return Config{}, fmt.Errorf("an AckTimeout of %v is out of range: use up to %v", c.AckTimeout, maxAckTimeout)
	}
	if c.RNRDelay < 0 || c.RNRDelay > maxRNRDelay {
		return Config{}, fmt.Errorf("an RNRDelay of %v is out of range: use up to %v", c.RNRDelay, maxRNRDelay)
	}
	if c.MTU != 0 && !isMTU(c.MTU) {
		return Config{}, fmt.Errorf("an MTU of %d is none of 256, 512, 1024, 2048 and 4096; Ethernet frames of 1500 bytes hold 1024", c.MTU)
	}
	if c.Timeout < 0 {
		return Config{}, fmt.Errorf("a Timeout of %v is negative", c.Timeout)
	}
	config := *c
	config.Source = c.Source.Unmap()
	return config, nil
}

// bound gives ctx a deadline, since the kernel waits a minute or more for a silent peer.
func (c *Config) bound(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return ctx, func() {}
	}
	if c.Timeout == 0 {
		return context.WithTimeout(ctx, DefaultTimeout)
	}
	return context.WithTimeout(ctx, c.Timeout)
}

func (c *Config) ackTimeoutCode() uint8 {
	units := (c.AckTimeout + ackTimeoutUnit - 1) / ackTimeoutUnit
	// Code 0 would mean no timeout at all.
	return uint8(max(1, bits.Len64(uint64(units-1))))
}

// rnrTimer returns the code of the shortest delay that is long enough. From 20 µs at code 2,
// each is in turn 1.5 and 1.33 times the one before. The longest has code 0.
func (c *Config) rnrTimer() uint8 {
	wanted := cmp.Or(c.RNRDelay, defaultRNRDelay)
	if wanted <= 10*time.Microsecond {
		return 1
	}
	for code := uint8(2); code < 32; code++ {
		if time.Duration(10+5*(code%2))*time.Microsecond<<(code/2) >= wanted {
			return code
		}
	}
	return 0
}

func retryCount(setting int) uint8 {
	if setting == 0 {
		return maxRetries
	}
	return uint8(max(setting, 0))
}

// depths are the Read depths of one side.
type depths struct{ responder, initiator uint8 }

// within lowers the depths that p asks for to fit under limit.
func (p Params) within(limit depths) depths {
	return depths{depth(p.ResponderResources, int(limit.responder)), depth(p.InitiatorDepth, int(limit.initiator))}
}

// depth rounds down to a power of two, because drivers round up to one, which
// would let a queue pair issue more Reads than its peer agreed to.
func depth(wanted, limit int) uint8 {
	if wanted != 0 {
		limit = min(limit, wanted)
	}
	if limit <= 0 {
		return 0
	}
	return 1 << (bits.Len(uint(min(limit, math.MaxUint8))) - 1)
}

func (d depths) min(other depths) depths {
	return depths{min(d.responder, other.responder), min(d.initiator, other.initiator)}
}

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return fmt.Errorf("the private data has %d bytes, and this message carries at most %d", len(data), limit)
	}
	return nil
}
