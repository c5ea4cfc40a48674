//! `#[derive(Classify)]`. Applications use it through the `staunch` crate.

use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::{
    Attribute, Data, DeriveInput, Error, Field, Fields, Ident, Member, Result, Type, parse_quote,
    spanned::Spanned,
};

const CHOICES: &str = "\
    #[class(transient)]   it had no effect, and may work later\n\
    #[class(uncertain)]   it may have taken effect, as after a timeout\n\
    #[class(permanent)]   it was refused, and would be again\n\
    #[class(throttled)]   this caller is over its quota\n\
    #[class(overloaded)]  the service cannot take work now\n\
    #[class(conflict)]    another writer won\n\
    #[class(broken)]      the reply cannot be understood\n\
    #[class(forward)]     as the error inside is classed\n\
    #[class(by_causes)]   by the causes of the error inside, which has no class";

/// Gives each variant of an error, or a struct, its class.
///
/// ```
/// use staunch::{Class, Classify};
/// use std::time::Duration;
///
/// #[derive(Debug, thiserror::Error, Classify)]
/// enum PayError {
///     #[error("the card was declined")]
///     #[class(permanent)]
///     Declined,
///     #[error("too many charges")]
///     #[class(throttled)]
///     TooMany { #[class(retry_after)] wait: Duration },
///     #[error("the gateway failed")]
///     #[class(forward)]
///     Gateway(#[from] std::io::Error),
/// }
///
/// assert_eq!(PayError::Declined.class(), Class::Permanent);
/// ```
///
/// | Attribute | The class is |
/// |---|---|
/// | `transient`, `uncertain`, `permanent`, `conflict`, `broken` | that one |
/// | `throttled`, `overloaded` | that one, with a hint from the field marked `#[class(retry_after)]`: a `Duration`, or an `Option` of one |
/// | `forward` | that of the error inside: the only field, or the one that thiserror takes for the source |
/// | `by_causes` | that of the first known cause of the error inside, which needs no class of its own |
///
/// A variant with no class is a compile error. Events name a failure by its variant.
#[proc_macro_derive(Classify, attributes(class))]
pub fn derive_classify(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    syn::parse(input).and_then(derive).unwrap_or_else(Error::into_compile_error).into()
}

fn derive(input: DeriveInput) -> Result<TokenStream> {
    let DeriveInput { ident: name, attrs, mut generics, data, .. } = input;
    let arms = match &data {
        Data::Struct(it) => vec![Arm::new(quote!(Self), &name, &attrs, &it.fields)?],
        Data::Enum(it) if word(&attrs)?.is_none() => {
            let arms = it.variants.iter().map(|variant| {
                let name = &variant.ident;
                Arm::new(quote!(Self::#name), name, &variant.attrs, &variant.fields)
            });
            arms.collect::<Result<_>>()?
        }
        _ => {
            return Err(Error::new(
                name.span(),
                "use a struct, or put a class on each variant of an enum",
            ));
        }
    };
    if generics.type_params().next().is_some() {
        for (inner, bound) in arms.iter().filter_map(|arm| arm.bound.as_ref()) {
            generics.make_where_clause().predicates.push(parse_quote!(#inner: #bound));
        }
    }
    let (parameters, arguments, bounds) = generics.split_for_impl();
    let failures = arms.iter().map(|Arm { pattern, failure, .. }| quote!(#pattern => #failure));
    let kinds = arms.iter().map(|Arm { pattern, kind, .. }| quote!(#pattern => #kind));
    let as_a_cause = generics.params.is_empty().then(|| quote!(::staunch::known_cause!(#name);));
    Ok(quote! {
        #as_a_cause

        #[automatically_derived]
        #[allow(unused_variables, deprecated)]
        impl #parameters ::staunch::Classify for #name #arguments #bounds {
            fn class(&self) -> ::staunch::Class {
                ::staunch::Classify::failure(self).class
            }

            fn failure(&self) -> ::staunch::Failure {
                match *self { #(#failures,)* }
            }

            fn kind(&self) -> ::core::option::Option<::staunch::Kind> {
                match *self { #(#kinds,)* }
            }
        }
    })
}

/// What one variant adds to the impl.
struct Arm<'a> {
    /// Binds `field`, if the class needs one.
    pattern: TokenStream,
    failure: TokenStream,
    kind: TokenStream,
    /// What the error inside must implement.
    bound: Option<(&'a Type, TokenStream)>,
}

impl<'a> Arm<'a> {
    fn new(
        path: TokenStream,
        name: &Ident,
        attrs: &[Attribute],
        fields: &'a Fields,
    ) -> Result<Self> {
        let choose = |at: &Ident, problem| {
            Error::new(at.span(), format!("{problem}. Choose one:\n{CHOICES}"))
        };
        let class = word(attrs)?.ok_or_else(|| choose(name, format!("`{name}` has no class")))?;
        let (hint, text) = (hint(fields)?, name.to_string());
        let named = quote!(::core::option::Option::Some(::staunch::Kind::Named(#text)));
        let pattern = |field: Option<&Member>| match field {
            Some(member) => quote!(#path { #member: ref field, .. }),
            None => quote!(#path { .. }),
        };
        let retry_after = match hint {
            Some(_) => quote!({ retry_after: ::core::convert::From::from(*field) }),
            None => quote!({ retry_after: ::core::option::Option::None }),
        };
        let class = match &*class.to_string() {
            "throttled" => quote!(Throttled #retry_after),
            "overloaded" => quote!(Overloaded #retry_after),
            _ if hint.is_some() => {
                return Err(Error::new(
                    class.span(),
                    "only `throttled` and `overloaded` have a `retry_after`",
                ));
            }
            "transient" => quote!(Transient),
            "uncertain" => quote!(Uncertain),
            "permanent" => quote!(Permanent),
            "conflict" => quote!(Conflict),
            "broken" => quote!(Broken),
            word @ ("forward" | "by_causes") => {
                let (member, Field { ty, .. }) = inner_error(fields).ok_or_else(|| {
                    Error::new(class.span(), "this needs one field, or one marked `#[source]`")
                })?;
                let (by, bound) = match word {
                    "forward" => (
                        quote_spanned!(ty.span()=> <#ty as ::staunch::Classify>),
                        quote!(::staunch::Classify),
                    ),
                    _ => (quote!(::staunch::causes), quote!(::std::error::Error + 'static)),
                };
                return Ok(Self {
                    pattern: pattern(Some(&member)),
                    failure: quote!(#by::failure(field).of_one_step()),
                    kind: quote!(#by::kind(field).or(#named)),
                    bound: Some((ty, bound)),
                });
            }
            _ => return Err(choose(&class, format!("`{class}` is not a class"))),
        };
        let failure = quote!(::staunch::Failure::from(::staunch::Class::#class));
        Ok(Self { pattern: pattern(hint.as_ref()), failure, kind: named, bound: None })
    }
}

/// The word in `#[class(…)]`, if there is that attribute.
fn word(attrs: &[Attribute]) -> Result<Option<Ident>> {
    let mut own = attrs.iter().filter(|attr| attr.path().is_ident("class"));
    match (own.next(), own.next()) {
        (_, Some(second)) => Err(Error::new_spanned(second, "this has a class already")),
        (first, None) => first.map(Attribute::parse_args).transpose(),
    }
}

fn hint(fields: &Fields) -> Result<Option<Member>> {
    let mut hint = None;
    for (member, field) in fields.members().zip(fields) {
        match word(&field.attrs)? {
            Some(word) if word == "retry_after" && hint.is_none() => hint = Some(member),
            Some(word) => {
                return Err(Error::new(
                    word.span(),
                    "only `retry_after` goes on a field, and only on one",
                ));
            }
            None => {}
        }
    }
    Ok(hint)
}

fn inner_error(fields: &Fields) -> Option<(Member, &Field)> {
    let is_marked =
        |attr: &Attribute| attr.path().is_ident("source") || attr.path().is_ident("from");
    let all = || fields.members().zip(fields);
    all().find(|(_, field)| field.attrs.iter().any(is_marked)).or_else(|| {
        all().find(|(_, field)| {
            fields.len() == 1 || field.ident.as_ref().is_some_and(|it| it == "source")
        })
    })
}
