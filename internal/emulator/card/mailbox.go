package card

import "slices"

// A slot of the command queue, after the driver's struct mlx5_cmd_layout.
const (
	logCommandSlots = 5
	logCommandSize  = 6

	slotInputLength  = 4
	slotInputBlocks  = 8
	slotInput        = 16
	slotOutput       = 32
	slotOutputBlocks = 48
	slotOutputLength = 56
	slotStatus       = 63

	ownedByFirmware = 1
)

// A message has its first bytes in the slot, and the rest in a chain of blocks.
const (
	messageHead  = 16
	leastMessage = 8
	blockData    = 512
	blockNext    = 560
	blockSize    = 576
	maxMessage   = 64 << 20 // the list of a region of 32 GiB
)

// delivery is why a command did not reach the firmware, or zero.
type delivery uint8

const (
	delivered        delivery = 0
	badOutputPointer delivery = 4
	badInputPointer  delivery = 5
	badInputLength   delivery = 7
	badOutputLength  delivery = 8
)

// runCommands runs those slots of a queue that have their bit set.
func (f *firmware) runCommands(queue uint64, slots uint32) {
	for i := range 1 << logCommandSlots {
		slot := f.memory.At(queue+uint64(i)<<logCommandSize, 1<<logCommandSize)
		if slots>>i&1 == 0 || slot == nil || slot[slotStatus]&ownedByFirmware == 0 {
			continue
		}
		// The commands that make and destroy the queue for these events are polled for.
		announced := f.events.queueFor(eventCommand) != nil
		slot[slotStatus] = byte(f.deliver(slot)) << 1
		if announced {
			f.events.commandEnded(i)
		}
	}
}

func (f *firmware) deliver(slot []byte) delivery {
	inLength, outLength := int(be.Uint32(slot[slotInputLength:])), int(be.Uint32(slot[slotOutputLength:]))
	switch {
	case inLength < leastMessage || inLength > maxMessage:
		return badInputLength
	case outLength < leastMessage || outLength > maxMessage:
		return badOutputLength
	}
	input := f.message(slot[slotInput:], be.Uint64(slot[slotInputBlocks:]), inLength)
	output := f.message(slot[slotOutput:], be.Uint64(slot[slotOutputBlocks:]), outLength)
	switch {
	case input == nil:
		return badInputPointer
	case output == nil:
		return badOutputPointer
	}
	answer := make([]byte, max(outLength, messageHead))
	f.execute(slices.Concat(input...), answer)
	for _, piece := range output {
		answer = answer[copy(piece, answer):]
	}
	return delivered
}

// message returns the pieces of a command or its answer, or nil if a block lies in no memory.
func (f *firmware) message(head []byte, next uint64, length int) [][]byte {
	pieces := [][]byte{head[:messageHead]}
	for length -= messageHead; length > 0; length -= blockData {
		block := f.memory.At(next, blockSize)
		if block == nil {
			return nil
		}
		pieces, next = append(pieces, block[:min(length, blockData)]), be.Uint64(block[blockNext:])
	}
	return pieces
}
