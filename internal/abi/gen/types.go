package main

import (
	"debug/dwarf"
	"fmt"
	"strings"
)

func camelCase(name string) string {
	var out strings.Builder
	for word := range strings.SplitSeq(name, "_") {
		if word != "" {
			out.WriteString(strings.ToUpper(word[:1]) + word[1:])
		}
	}
	return out.String()
}

func underlying(t dwarf.Type) dwarf.Type {
	for {
		alias, ok := t.(*dwarf.TypedefType)
		if !ok {
			return t
		}
		t = alias.Type
	}
}

// fieldName names an anonymous union after its first member.
func fieldName(field *dwarf.StructField) string {
	if field.Name == "" {
		return fieldName(underlying(field.Type).(*dwarf.StructType).Field[0])
	}
	return camelCase(field.Name)
}

// alignment is Go's for the type that stands for t.
func alignment(t dwarf.Type) int64 {
	switch t := underlying(t).(type) {
	case *dwarf.ArrayType:
		return alignment(t.Type)
	case *dwarf.StructType:
		widest := int64(1)
		for _, field := range t.Field {
			if field.Type.Size() > 0 {
				widest = max(widest, alignment(field.Type))
			}
		}
		return widest
	default:
		return t.Size()
	}
}

// typeWriter writes Go declarations, each once.
type typeWriter struct {
	out     *strings.Builder
	written map[string]bool
}

// goType returns the Go spelling of t, declaring it as name if it is anonymous.
func (w *typeWriter) goType(t dwarf.Type, name string) string {
	switch t := underlying(t).(type) {
	case *dwarf.IntType:
		return fmt.Sprintf("int%d", 8*t.Size())
	case *dwarf.ArrayType:
		return fmt.Sprintf("[%d]%s", t.Count, w.goType(t.Type, name))
	case *dwarf.StructType:
		switch {
		case t.StructName != "" && !wanted.MatchString(t.StructName):
			return fmt.Sprintf("[%d]byte", t.Size())
		case t.Kind == "union" && onlyIntegers(t):
			return fmt.Sprintf("uint%d", 8*t.Size())
		case t.StructName != "":
			name = camelCase(t.StructName)
		}
		w.declare(t, name)
		return name
	default:
		return fmt.Sprintf("uint%d", 8*t.Size())
	}
}

func onlyIntegers(union *dwarf.StructType) bool {
	for _, member := range union.Field {
		switch underlying(member.Type).(type) {
		case *dwarf.StructType, *dwarf.ArrayType:
			return false
		}
	}
	return true
}

func (w *typeWriter) declare(t *dwarf.StructType, name string) {
	if w.written[name] {
		return
	}
	w.written[name] = true
	if t.Kind == "union" {
		w.declareUnion(t, name)
	} else {
		w.declareStruct(t, name)
	}
}

func (w *typeWriter) declareUnion(t *dwarf.StructType, name string) {
	word := alignment(t)
	text := fmt.Sprintf("type %s [%d]uint%d\n\n", name, t.Size()/word, 8*word)
	for _, member := range t.Field {
		memberType := w.goType(member.Type, name+fieldName(member))
		text += fmt.Sprintf("func (u *%s) %s() *%s { return (*%[3]s)(unsafe.Pointer(u)) }\n\n", name, fieldName(member), memberType)
	}
	w.out.WriteString(text)
}

func (w *typeWriter) declareStruct(t *dwarf.StructType, name string) {
	text := fmt.Sprintf("type %s struct {\n", name)
	var end int64
	padTo := func(offset int64) {
		if offset > end {
			text += fmt.Sprintf("_ [%d]byte\n", offset-end)
		}
	}
	for _, field := range t.Field {
		if field.Type.Size() <= 0 {
			continue
		}
		padTo(field.ByteOffset)
		text += fmt.Sprintf("%s %s\n", fieldName(field), w.goType(field.Type, name+fieldName(field)))
		end = field.ByteOffset + field.Type.Size()
	}
	padTo(t.Size())
	w.out.WriteString(text + "}\n\n")
}
