package uverbs

import (
	"fmt"
	"math/bits"
	"time"

	"github.com/verbena-rdma/verbena/internal/abi"
)

// DeviceAttr is a device's identity and limits.
type DeviceAttr struct {
	Firmware                  string
	NodeGUID, SystemImageGUID uint64
	VendorID, PartID          uint32
	HardwareVersion           uint32
	// Ports are numbered from 1 to this.
	Ports int
	// CompletionVectors is the number of interrupts that queues can spread over.
	CompletionVectors int

	// The most objects of each kind, for all users together.
	MaxPD, MaxMR, MaxMW, MaxCQ, MaxQP, MaxSRQ, MaxAH int

	MaxMRSize uint64
	// MaxCQE, MaxQPWR and MaxSRQWR are the greatest depths of queues. mlx5 may
	// give a MaxQPWR for its largest kind of request, and then takes more of others.
	MaxCQE, MaxQPWR, MaxSRQWR int
	// MaxSGE, MaxReadSGE and MaxSRQSGE are the longest lists of one request.
	MaxSGE, MaxReadSGE, MaxSRQSGE int
	// MaxQPReadAtomic is the most reads and atomics that a queue pair serves at
	// once, and MaxQPInitReadAtomic the most that it has under way.
	MaxQPReadAtomic, MaxQPInitReadAtomic int

	// Atomics tells whether OpCompareSwap and OpFetchAdd work.
	Atomics bool
	// MemoryWindows tells whether the device has type-2 windows.
	MemoryWindows bool
	// ClockKHz is the rate of the clock that stamps completions, or zero if there is none.
	ClockKHz uint64
	// These bound [CQ.Moderate], and are zero on a device that cannot.
	MaxModerationCount  int
	MaxModerationPeriod time.Duration
	// Capabilities are the kernel's IB_DEVICE_* bits.
	Capabilities uint32
}

func (d *Device) queryAttr(vectors int) error {
	var extended abi.IbUverbsExQueryDeviceResp
	if err := d.invoke(extendedCommand|abi.IB_USER_VERBS_EX_CMD_QUERY_DEVICE, abi.Bytes(&abi.IbUverbsExQueryDevice{}), abi.Bytes(&extended)); err != nil {
		return err
	}
	r, moderation := &extended.Base, &extended.CqModerationCaps
	const type2 = abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2A | abi.IB_UVERBS_DEVICE_MEM_WINDOW_TYPE_2B
	d.attr = DeviceAttr{
		Firmware: fmt.Sprintf("%d.%d.%d", uint16(r.FwVer>>32), uint16(r.FwVer>>16), uint16(r.FwVer)),
		NodeGUID: bits.ReverseBytes64(r.NodeGuid), SystemImageGUID: bits.ReverseBytes64(r.SysImageGuid),
		VendorID: r.VendorId, PartID: r.VendorPartId, HardwareVersion: r.HwVer,
		Ports: int(r.PhysPortCnt), CompletionVectors: vectors,
		MaxPD: int(r.MaxPd), MaxMR: int(r.MaxMr), MaxMW: int(r.MaxMw), MaxCQ: int(r.MaxCq),
		MaxQP: int(r.MaxQp), MaxSRQ: int(r.MaxSrq), MaxAH: int(r.MaxAh),
		MaxMRSize: r.MaxMrSize, MaxCQE: int(r.MaxCqe), MaxQPWR: int(r.MaxQpWr), MaxSRQWR: int(r.MaxSrqWr),
		MaxSGE: int(r.MaxSge), MaxReadSGE: int(r.MaxSgeRd), MaxSRQSGE: int(r.MaxSrqSge),
		MaxQPReadAtomic: int(r.MaxQpRdAtom), MaxQPInitReadAtomic: int(r.MaxQpInitRdAtom),
		Atomics: r.AtomicCap != 0, MemoryWindows: r.DeviceCapFlags&type2 != 0 && r.MaxMw != 0,
		Capabilities: r.DeviceCapFlags, ClockKHz: extended.HcaCoreClock,
		MaxModerationCount: int(moderation.MaxCqModerationCount), MaxModerationPeriod: time.Duration(moderation.MaxCqModerationPeriod) * time.Microsecond,
	}
	return nil
}
