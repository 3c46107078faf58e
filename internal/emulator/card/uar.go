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
		out.SetPd(number)
	}
	return err
}

func (f *firmware) freeUAR(in header, _ answer) error {
	delete(f.uars, in.Pd())
	return f.freeNumber(kindUAR, in.Pd())
}

// ring takes a store to a page of doorbells.
func (f *firmware) ring(page uint32, offset int, data []byte) {
	switch uar := f.uars[page]; {
	case uar == nil || offset == uarUpdateEQ:
	case offset == uarArmEQ && len(data) == 4:
		f.events.arm(be.Uint32(data))
	default:
		uar.Store(offset, data)
	}
}
