// Package sim is a simulated ConnectX adapter with the kernel that drives it.
//
// A [Kernel] stands in for the operating system below the system-call seam, so
// the whole stack runs on it unchanged, with no root and no device. It checks
// commands as Linux 6.12 and its mlx5 driver do, and passes them on to package
// connectx, which holds every queue to its strict rules.
//
// By default a request runs inside its doorbell, on the goroutine that posted
// it. Pause and Step give the order to a test instead, and Inject,
// [Kernel.FailSyscall] and [Kernel.OnCMEvent] make things go wrong.
package sim

import (
	"cmp"
	"fmt"
	"os"

	"github.com/verbena-rdma/verbena/internal/abi"
	"github.com/verbena-rdma/verbena/internal/emulator/extent"
	"github.com/verbena-rdma/verbena/internal/sys"
)

// Config is the shape of a simulated host. The zero value has one RoCE adapter.
type Config struct {
	// Devices are the adapters. The nth, from 1, has the addresses 192.0.2.n
	// and 2001:db8::n.
	Devices []DeviceConfig
	// LockLimit is RLIMIT_MEMLOCK in bytes. Zero is unlimited, and NoLocking is a limit of zero.
	LockLimit int64
	// PageSize is a power of two. It is never less than the host's.
	PageSize int
	// Privileged allows ports below 1024, and controlled Q_Keys.
	Privileged bool
	// CMError is what opening rdma_cm fails with: ENOENT if its module is not loaded.
	CMError error
	// NoRDMA leaves out the whole subsystem, netlink family included.
	NoRDMA bool
	// ForeignRings allows rings in memory that did not come from MapAnonymous.
	ForeignRings bool
}

// NoLocking is the LockLimit of a process that may pin nothing.
const NoLocking = -1

// DeviceConfig is the shape of one adapter. The zero value is a ConnectX-5 on RoCE.
type DeviceConfig struct {
	// Name defaults to mlx5_0, mlx5_1 and so on.
	Name       string
	InfiniBand bool
	// NoWriteCombining leaves out BlueFlame, as in many virtual machines.
	NoWriteCombining bool
	NoWindows        bool
	// NoECE leaves out enhanced connection establishment. With it, LacksECE are options
	// that this adapter lacks.
	NoECE    bool
	LacksECE uint32
	// NoRoCE leaves a port that is active and has no GID, as a switchdev uplink's.
	NoRoCE bool
	// NoAddresses leaves the interface without IP addresses.
	NoAddresses bool
	// MTU is the port's, in bytes. The default is 1,024, and 4,096 on InfiniBand.
	MTU int
	// CQEVersion0 makes completions name their queue pair by number alone.
	CQEVersion0 bool
	// UARs is how many UAR pages one context may allocate. The default is 256.
	UARs int
	// DriverID and ABI, if not zero, replace those of mlx5.
	DriverID uint32
	ABI      uint64
	// OpenError is what opening the device node fails with, such as EACCES.
	OpenError error
}

const defaultUARs = 256

// ECE is the options of an adapter that lacks none: version 1, and four bits.
const ECE = 1<<28 | 0b1111

func (c *DeviceConfig) ece() uint32 {
	if c.NoECE {
		return 0
	}
	return ECE &^ c.LacksECE
}

func (c *Config) withDefaults() Config {
	var full Config
	if c != nil {
		full = *c
	}
	full.PageSize = max(extent.CeilPowerOfTwo(full.PageSize), os.Getpagesize())
	full.LockLimit = max(cmp.Or(full.LockLimit, sys.Unlimited), 0)
	if full.Devices == nil {
		full.Devices = make([]DeviceConfig, 1)
	}
	return full
}

func (c DeviceConfig) withDefaults(position int) DeviceConfig {
	c.Name = cmp.Or(c.Name, fmt.Sprintf("mlx5_%d", position))
	c.UARs = cmp.Or(c.UARs, defaultUARs)
	if c.InfiniBand {
		c.MTU = cmp.Or(c.MTU, 4096)
	}
	c.MTU = cmp.Or(c.MTU, 1024)
	c.DriverID = cmp.Or(c.DriverID, abi.RDMA_DRIVER_MLX5)
	c.ABI = cmp.Or(c.ABI, abi.MLX5_IB_UVERBS_ABI_VERSION)
	return c
}
