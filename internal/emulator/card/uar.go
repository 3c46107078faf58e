package card

// The registers of a UAR that concern event queues.
const (
	uarArmEQ    = 0x40
	uarUpdateEQ = 0x48
)

func (f *firmware) allocUAR(_ header, out answer) error {
	number, err := f.newNumber(kindUAR)
	if err == nil {
		f.uars[number] = f.adapter.NewUAR()
		out.setNumber(number)
	}
	return err
}

func (f *firmware) freeUAR(in header, _ answer) error {
	delete(f.uars, in.number())
	return f.freeNumber(kindUAR, in.number())
}

// ring takes a store to a page of doorbells.
func (f *firmware) ring(page uint32, offset int, data []byte) {
	switch uar := f.uars[page]; {
	case uar == nil:
	case (offset == uarArmEQ || offset == uarUpdateEQ) && len(data) == 4:
		f.events.update(be.Uint32(data), offset == uarArmEQ)
	default:
		uar.Store(offset, data)
	}
}
