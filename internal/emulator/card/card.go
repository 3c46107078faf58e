// Package card is a ConnectX-5 on RoCE, as a PCI function of a QEMU guest.
// Linux's own mlx5 driver binds to it. The driver is real; the firmware is a
// reading of that driver's source, and has not been compared with a card.
//
// An access of the guest takes this path:
//
//	proxy        QEMU's x-pci-proxy-dev asks over a socket, and waits
//	function     configuration space and MSI-X
//	registers    the first pages of the BAR, with the command queue's doorbell
//	firmware     checks a command, and makes or changes an object
//	connectx     the queues and keys, and the doorbells in the rest of the BAR
//
// The port leads nowhere: only queue pairs of the same card reach each other.
package card

import (
	"encoding/binary"
	"sync"

	"github.com/verbena-rdma/verbena/internal/emulator/connectx"
)

var be, le = binary.BigEndian, binary.LittleEndian

// Config is the shape of a card. The zero value is a virtual function with BlueFlame.
type Config struct {
	Physical bool
	// NoWriteCombining fails the driver's test of it, as many virtual machines do.
	NoWriteCombining bool
}

// Card is safe for concurrent use.
type Card struct {
	// Control breaks connections, and has the counts and the violations.
	connectx.Control

	mu        sync.Mutex
	fabric    *connectx.Fabric
	memory    guestMemory
	function  function
	registers registers
	firmware  *firmware
	dead      bool
}

// New returns a card. It sends an interrupt by calling signal, which must write
// data to the guest's address, and must not call the card.
func New(config Config, signal func(address uint64, data uint32)) *Card {
	c := &Card{function: newFunction(config.Physical, signal), registers: newRegisters()}
	c.fabric = connectx.NewFabric(&c.mu)
	c.Control = c.fabric.Control()
	c.firmware = newFirmware(&c.memory, c.function.interrupt, c.registers.ticks, c.fabric.AddAdapter(connectx.AdapterSpec{
		Memory: &c.memory, PageSize: pageSize, MTU: largestDatagram, WriteCombining: !config.NoWriteCombining, ECE: ECE,
	}))
	return c
}

// ECE is the options that the card offers: version 1, and two bits with no meaning.
const ECE = 1<<28 | 0b11

// Report is what tests can learn of the card.
type Report struct {
	// Commands are the latest since the report before.
	Commands []Command
	// Keys are those that are not free, by name.
	Keys map[uint32]connectx.KeyContext
	QPs  []connectx.QPInfo
}

// Report returns the card's state, and forgets the commands.
func (c *Card) Report() Report {
	r := Report{QPs: c.QPs(), Keys: map[uint32]connectx.KeyContext{}}
	c.mu.Lock()
	defer c.mu.Unlock()
	r.Commands, c.firmware.journal = c.firmware.journal, nil
	for key := range c.firmware.adapter.Keys() {
		if context := key.Context(); !context.Free {
			r.Keys[key.Name()] = context
		}
	}
	return r
}

// SetLink takes the port down or up.
func (c *Card) SetLink(up bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.firmware.setLink(up)
}

// SetDead kills the card, which then forgets everything, and whose BAR reads as
// all ones. Or it makes it ready for a driver again.
func (c *Card) SetDead(dead bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.dead = dead; dead {
		c.firmware.reset()
	}
}

// Halt makes the card drop its work, so that Serve soon notices a closed socket.
func (c *Card) Halt() { c.fabric.Halt() }

// readBAR fills data from an offset in the BAR.
func (c *Card) readBAR(offset int, data []byte) {
	switch {
	case c.dead:
		for i := range data {
			data[i] = 0xff
		}
	case inMSIXTable(offset, data):
		c.function.readTable(offset-msixTable, data)
	default:
		c.registers.read(offset, data)
	}
}

func (c *Card) writeBAR(offset int, data []byte) {
	switch {
	case c.dead:
	case inMSIXTable(offset, data):
		c.function.writeTable(offset-msixTable, data)
	case offset == commandDoorbell && len(data) == 4:
		c.firmware.runCommands(c.registers.commandQueue(), be.Uint32(data))
	case offset < firstUAR*pageSize:
		c.registers.write(offset, data)
	default:
		c.firmware.ring(uint32(offset/pageSize), offset%pageSize, data)
	}
}
