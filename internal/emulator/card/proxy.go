package card

import "fmt"

// A message of QEMU's x-pci-proxy-dev, after its mpqemu-link.h, is little-endian:
// a kind, the length of the body, and the body. The guest waits for each
// answer, also to a write.
const (
	proxyLength = 8
	proxyHeader = 16
	// memoryRegions is how many a map has room for: their addresses, sizes and offsets in turn.
	memoryRegions = 8
	proxyMaxBody  = 3 * 8 * memoryRegions
)

type proxyKind uint32

const (
	proxyMemoryMap proxyKind = iota
	proxyAnswer
	proxyConfigWrite
	proxyConfigRead
	proxyBARWrite
	proxyBARRead
	proxyPinInterrupt
	proxyReset
)

// access carries out a message that QEMU waits on, and returns what it reads.
func (c *Card) access(kind proxyKind, body *[proxyMaxBody]byte) (value [8]byte, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Configuration space has an offset, a value and a width in four bytes each.
	// The BAR has the guest's address and a value in eight, and then the width.
	configOffset, configWidth := int(le.Uint32(body[:])), min(le.Uint32(body[8:]), 4)
	barOffset, barWidth := int(le.Uint64(body[:])%barSize), min(le.Uint32(body[16:]), 8)
	switch kind {
	case proxyConfigRead:
		c.function.readConfig(configOffset, value[:configWidth])
	case proxyConfigWrite:
		c.function.writeConfig(configOffset, body[4:][:configWidth])
	case proxyBARRead:
		c.readBAR(barOffset, value[:barWidth])
	case proxyBARWrite:
		c.writeBAR(barOffset, body[8:][:barWidth])
	case proxyReset:
		c.firmware.reset()
	default:
		err = fmt.Errorf("QEMU sent a message of the unknown kind %d", kind)
	}
	return value, err
}
