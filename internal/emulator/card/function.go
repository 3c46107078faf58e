package card

const (
	pageSize = 4096
	barSize  = 32 << 20
	vectors  = 16

	vendorMellanox   = 0x15b3
	physicalFunction = 0x1017
	virtualFunction  = 0x1018
)

// Places in configuration space.
const (
	configIdentity     = 0x00
	configCommand      = 0x04
	configClass        = 0x08
	configBAR          = 0x10
	configSubsystem    = 0x2c
	configCapabilities = 0x34
	configMSIX         = 0x40
	configSize         = 256
)

// MSI-X has its table and its pending bits in the BAR.
const (
	msixTable     = 0x2000
	msixPending   = 0x3000
	msixEntrySize = 16

	msixID        = 0x11
	msixEnabled   = 1 << 31
	msixAllMasked = 1 << 30
	msixData      = 8
	msixControl   = 12
	msixMasked    = 1

	// interruptAddress starts the megabyte in which x86 takes interrupts.
	interruptAddress = 0xfee0_0000
)

// function is the card's PCI side: plain PCI with one BAR, MSI-X and no interrupt pin.
type function struct {
	config, writable [configSize]byte
	table            [vectors * msixEntrySize]byte
	pending          [vectors]bool
	signal           func(address uint64, data uint32)
}

func newFunction(physical bool, signal func(uint64, uint32)) function {
	const (
		hasCapabilities               = 1 << 20
		memoryEnable, master, pinMask = 1 << 1, 1 << 2, 1 << 10
		classEthernet                 = 0x0200_0000
	)
	f, part := function{signal: signal}, uint32(virtualFunction)
	if physical {
		part = physicalFunction
	}
	// QEMU sizes the BAR as soon as it is plugged, so the masks are there from the start.
	for offset, word := range map[int]struct{ value, writable uint32 }{
		configIdentity:     {value: part<<16 | vendorMellanox},
		configCommand:      {hasCapabilities, memoryEnable | master | pinMask},
		configClass:        {value: classEthernet},
		configBAR:          {writable: 1<<32 - barSize},
		configSubsystem:    {value: 1<<16 | vendorMellanox},
		configCapabilities: {value: configMSIX},
		configMSIX:         {(vectors-1)<<16 | msixID, msixEnabled | msixAllMasked},
		configMSIX + 4:     {value: msixTable},
		configMSIX + 8:     {value: msixPending},
	} {
		le.PutUint32(f.config[offset:], word.value)
		le.PutUint32(f.writable[offset:], word.writable)
	}
	for vector := range vectors {
		f.table[vector*msixEntrySize+msixControl] = msixMasked
	}
	return f
}

func (f *function) readConfig(offset int, data []byte) {
	copy(data, f.config[min(offset, configSize):])
}

func (f *function) writeConfig(offset int, data []byte) {
	for i := offset; i < min(offset+len(data), configSize); i++ {
		f.config[i] = f.config[i]&^f.writable[i] | data[i-offset]&f.writable[i]
	}
	f.deliver()
}

func inMSIXTable(offset int, data []byte) bool {
	return offset >= msixTable && offset+len(data) <= msixTable+vectors*msixEntrySize
}

func (f *function) readTable(offset int, data []byte) { copy(data, f.table[offset:]) }

func (f *function) writeTable(offset int, data []byte) {
	copy(f.table[offset:], data)
	f.deliver()
}

func (f *function) interrupt(vector int) {
	f.pending[vector] = true
	f.deliver()
}

// deliver sends the interrupts that are pending and not masked.
func (f *function) deliver() {
	if le.Uint32(f.config[configMSIX:])&(msixEnabled|msixAllMasked) != msixEnabled {
		return
	}
	for vector, pending := range f.pending {
		if entry := f.table[vector*msixEntrySize:]; pending && entry[msixControl]&msixMasked == 0 {
			// A write to any other address could come back to the card.
			if f.pending[vector] = false; le.Uint64(entry)>>20 == interruptAddress>>20 {
				f.signal(le.Uint64(entry), le.Uint32(entry[msixData:]))
			}
		}
	}
}
