package card

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

// Places in the BAR, after the driver's struct mlx5_init_seg. The rest reads as
// zero, which means ready and healthy.
const (
	firmwareVersion = 0x0000
	commandAddress  = 0x0010
	commandDoorbell = 0x0018
	internalTimer   = 0x1000
	healthCounter   = 0x1010
	registersSize   = 0x2000
	// firstUAR is the first page of doorbells.
	firstUAR = 16
)

// registers is the start of the BAR.
type registers struct {
	bytes   [registersSize]byte
	started time.Time
}

func newRegisters() registers {
	const major, minor, subminor, commandInterface = 16, 35, 1000, 5
	r := registers{started: time.Now()}
	be.PutUint64(r.bytes[firmwareVersion:], minor<<48|major<<32|commandInterface<<16|subminor)
	return r
}

func (r *registers) ticks() uint64 { return connectx.Ticks(time.Since(r.started)) }

func (r *registers) read(offset int, data []byte) {
	// The driver gives the card up if the health counter stands still.
	be.PutUint32(r.bytes[healthCounter:], uint32(time.Since(r.started).Milliseconds())&mask24)
	be.PutUint64(r.bytes[internalTimer:], r.ticks())
	r.bytes[commandAddress+7] = logCommandSlots<<4 | logCommandSize
	copy(data, r.bytes[min(offset, registersSize):])
}

// write takes only the address of the command queue.
func (r *registers) write(offset int, data []byte) {
	if offset >= commandAddress && offset+len(data) <= commandDoorbell {
		copy(r.bytes[offset:], data)
	}
}

func (r *registers) commandQueue() uint64 {
	return be.Uint64(r.bytes[commandAddress:]) &^ (pageSize - 1)
}
