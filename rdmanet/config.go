package rdmanet

import (
	"cmp"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/rdmacm"
	"github.com/verbena-rdma/verbena/uverbs"
)

const (
	leastBuffer = 2 * firstHalf
	mostBuffer  = 1 << 30
	// connectionCost is what a connection pins before it grows: its buffers, and mlx5's queues.
	connectionCost = 2*leastBuffer + 64<<10
	// growthShare is the part of MaxPinned that is for larger buffers.
	growthShare = 4
)

// Config adjusts connections. A nil or zero Config means the defaults.
type Config struct {
	// CM has the settings of the path, such as the source address and the traffic class.
	CM rdmacm.Config
	// Polling is how a Read or Write waits.
	Polling uverbs.Polling
	// KeepAlive is how long a connection may send nothing before it checks that the peer's
	// device still answers. The default is 30 s, and a negative one turns that off.
	KeepAlive time.Duration
	// MaxBuffer is how far each direction's buffer may grow while data moves fast, if
	// locked memory allows. It begins at 64 KiB. The default is 1 MiB.
	MaxBuffer int

	// MaxConnections is the most that a listener has, from their request until they are
	// closed. It refuses more. The default is 4,096.
	MaxConnections int
	// MaxPinned bounds the locked memory of a listener's connections. A quarter is for
	// buffers that grow, and each connection takes 192 KiB of the rest. The default is 1 GiB.
	MaxPinned int64
	// HandshakeTimeout is how long a listener waits for a peer to confirm its request. The
	// default is 10 s.
	HandshakeTimeout time.Duration
}

func (c *Config) withDefaults() (Config, error) {
	config := *cmp.Or(c, &Config{})
	config.KeepAlive = cmp.Or(config.KeepAlive, 30*time.Second)
	config.MaxBuffer = cmp.Or(config.MaxBuffer, 1<<20)
	config.MaxConnections = cmp.Or(config.MaxConnections, 4096)
	config.MaxPinned = cmp.Or(config.MaxPinned, 1<<30)
	config.HandshakeTimeout = cmp.Or(config.HandshakeTimeout, 10*time.Second)
	switch {
	case config.MaxBuffer < leastBuffer || config.MaxBuffer > mostBuffer:
		return config, fmt.Errorf("a MaxBuffer of %d bytes is out of range: use 64 KiB to 1 GiB", config.MaxBuffer)
	case config.connectionsThatFit() < 1:
		return config, fmt.Errorf("a MaxPinned of %d bytes holds no connection: use at least 256 KiB", config.MaxPinned)
	case config.MaxConnections < 0:
		return config, fmt.Errorf("a MaxConnections of %d is negative", config.MaxConnections)
	case config.HandshakeTimeout < 0:
		return config, fmt.Errorf("a HandshakeTimeout of %v is negative", config.HandshakeTimeout)
	case config.Polling > uverbs.Sleep:
		return config, fmt.Errorf("%v is none of Adaptive, Spin and Sleep", config.Polling)
	}
	return config, nil
}

func (c *Config) connectionsThatFit() int64 {
	return (c.MaxPinned - c.MaxPinned/growthShare) / connectionCost
}
