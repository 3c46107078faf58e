package card

// guestMemory is the guest's RAM. There is no IOMMU, so a bus address is a physical one.
type guestMemory struct{ segments []segment }

type segment struct {
	start uint64
	bytes []byte
}

// At implements connectx.Memory.
func (m *guestMemory) At(address uint64, length int) []byte {
	for _, s := range m.segments {
		offset, size := address-s.start, uint64(len(s.bytes))
		if address >= s.start && offset <= size && uint64(length) <= size-offset {
			return s.bytes[offset:][:length:length]
		}
	}
	return nil
}
